"""JSON in, and problems out. Errors become statuses here and nowhere else."""

import re
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec
from starlette.types import Send

from sightrank.api import Problem
from sightrank.errors import Invalid, SightrankError, TooLarge, Unreadable
from sightrank.limits import MAX_JSON_VALUES

T = TypeVar("T")
Headers = list[tuple[bytes, bytes]]

_NOT_A_VALUES_START = bytes(set(range(256)) - set(b",[{"))
_SMALL_BODY_BYTES, _MAX_EXTREME_NUMBERS = 48 << 10, 2_000
_DIGITS_ALIKE = bytes.maketrans(b"123456789E]}", b"000000000e,,")
_EXTREME, _LONG = re.compile(rb"e000+,"), b"0" * 80 + b","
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


def check_volume(body: bytes, field: str | None = None) -> None:
    """Refuses JSON of too many values before any is built, since decoding holds up every other request."""
    if len(body) > MAX_JSON_VALUES and len(body.translate(None, _NOT_A_VALUES_START)) > MAX_JSON_VALUES:
        raise TooLarge(
            f"JSON may have {MAX_JSON_VALUES} values, counted by commas and opening brackets", field
        )
    if len(body) > _SMALL_BODY_BYTES and _extreme_numbers(body) > _MAX_EXTREME_NUMBERS:
        message = f"JSON may have {_MAX_EXTREME_NUMBERS} numbers with 80 digits, or an exponent of three"
        raise TooLarge(message, field)


def _extreme_numbers(body: bytes) -> int:
    """Counts numbers such as `1e308`. They, and very long ones, take a hundred times as long."""
    shapes = body.translate(_DIGITS_ALIKE, b" \t\r\n+-.")
    return shapes.count(_LONG) + sum(1 for _ in islice(_EXTREME.finditer(shapes), _MAX_EXTREME_NUMBERS + 1))


def decode(decoder: "msgspec.json.Decoder[T]", body: bytes, field: str | None = None) -> T:
    check_volume(body, field)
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
