"""Reads request bodies. One that did not arrive whole is refused, and never passes for a shorter one."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Receive, Scope

from sightrank.errors import TooLarge, Unreadable

BODIES_BYTES = 512 << 20
"""The capacity for JSON bodies that are still arriving, and again for uploads until they are stored."""
_BODY_SECONDS = 60


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body may have at most {limit} bytes")


async def read_body(
    scope: Scope, receive: Receive, limit: int, take: Callable[[int], None], first: Message | None = None
) -> bytes:
    """`take` is told of each chunk's size, and may refuse it. `first` is a message already received."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            message = first or await receive()
            while message["type"] == "http.request":
                chunks.append(chunk := message["body"])
                if (size := size + len(chunk)) > limit:
                    raise too_large(limit)
                take(len(chunk))
                if not message["more_body"]:
                    break
                message = await receive()
    except TimeoutError:
        raise Unreadable(f"the body did not arrive within {_BODY_SECONDS} s") from None
    if message["type"] != "http.request" or size != int(dict(scope["headers"]).get(b"content-length", size)):
        raise Unreadable("the body was cut short")
    return b"".join(chunks)
