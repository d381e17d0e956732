"""What the FastAPI routes share: the service, the caller, IDs in paths, and JSON in and out."""

from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from fastapi import Request, Response

from sightrank.errors import Invalid
from sightrank.limits import MAX_ID_LENGTH, MAX_JSON_BYTES
from sightrank.storage.keys import Key
from sightrank_service.http.bodies import read_body
from sightrank_service.http.wire import decode
from sightrank_service.service import Service

T = TypeVar("T")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def advertiser_of(request: Request) -> str | None:
    key: Key = request.scope["key"]
    return key.advertiser


def path_id(escaped: str, field: str) -> str:
    try:
        value = unquote(escaped, errors="strict")
    except UnicodeDecodeError:
        raise Invalid(f"{field} is not UTF-8", field) from None
    return checked_id(value, field)


def checked_id(value: str, field: str) -> str:
    if len(value) > MAX_ID_LENGTH or "\0" in value or value != value.strip():
        raise Invalid(f"{field} may have {MAX_ID_LENGTH} characters, no NUL, and no space at an end", field)
    return value


async def json_bytes(request: Request, limit: int = MAX_JSON_BYTES) -> bytes:
    with request.app.state.json_bytes.holding(request.scope["key"]) as take:
        return await read_body(request.scope, request.receive, limit, take)


async def json_body(request: Request, kind: type[T], limit: int = MAX_JSON_BYTES) -> T:
    return decode(msgspec.json.Decoder(kind), await json_bytes(request, limit))


def reply(message: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(message), status, media_type="application/json")
