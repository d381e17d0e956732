"""Bodies in, and problems out. Errors become statuses here and nowhere else."""

import asyncio
import re
from typing import NamedTuple, TypeVar

import msgspec
from starlette.types import Receive, Send

from sightrank.api import Problem
from sightrank.errors import Invalid, SightrankError, TooLarge, Unavailable, Unreadable
from sightrank.limits import MAX_JSON_BYTES

T = TypeVar("T")
Headers = list[tuple[bytes, bytes]]

BODY_SECONDS = 60
_MAX_BYTES_IN_FLIGHT = 256 << 20
_JSON = (b"content-type", b"application/json")
_EXTRA_HEADERS: dict[int, Headers] = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


class Answer(NamedTuple):
    status: int
    body: bytes

    @property
    def headers(self) -> Headers:
        return [_JSON, (b"content-length", b"%d" % len(self.body)), *_EXTRA_HEADERS.get(self.status, ())]

    async def send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        await send({"type": "http.response.body", "body": self.body})


def problem(error: SightrankError) -> Answer:
    return Answer(error.status, msgspec.json.encode(Problem(str(error), error.field)))


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body may have at most {limit} bytes")


class BodyReader:
    """Reads bodies, with a limit on each one and on the sum of those that are still arriving."""

    def __init__(self) -> None:
        self._in_flight = 0

    async def rest(self, first: bytes, receive: Receive) -> bytes:
        chunks, held = [first], 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Unreadable("the body was cut short")
                    chunks.append(chunk := message["body"])
                    held += len(chunk)
                    self._in_flight += len(chunk)
                    if len(first) + held > MAX_JSON_BYTES:
                        raise too_large(MAX_JSON_BYTES)
                    if self._in_flight > _MAX_BYTES_IN_FLIGHT:
                        raise Unavailable("too many large bodies are arriving")
                    if not message.get("more_body"):
                        return b"".join(chunks)
        except TimeoutError:
            raise Unreadable(f"the body did not arrive within {BODY_SECONDS} s") from None
        finally:
            self._in_flight -= held


def decode(decoder: "msgspec.json.Decoder[T]", body: bytes, field: str | None = None) -> T:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        message, _, path = str(error)[:400].partition(" - at `$")
        named = re.search(r"field `(.*)`$", message)
        where = ".".join(filter(None, (field, path.strip(".`"), named and named[1])))
        raise Invalid(f"{where}: {message}" if where else message, where or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        at = re.search(r"\(byte (\d+)\)", str(error))
        nearby = at and body[max(int(at[1]) - 24, 0) : int(at[1]) + 8].decode(errors="replace")
        near = f", near {nearby!r}" if at else ""
        raise Unreadable(f"{field or 'the body'} is not valid JSON: {error}{near}", field) from None
