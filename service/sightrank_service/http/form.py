"""An upload's form. Only a whole one is accepted, since a part that went missing would blank the ad."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser

from sightrank.errors import Invalid, TooLarge, Unreadable
from sightrank.limits import MAX_FEATURES_BYTES, MAX_PICTURE_BYTES
from sightrank_service.http.wire import decode

MAX_UPLOAD_BYTES = MAX_PICTURE_BYTES + 2 * MAX_FEATURES_BYTES

_STEP_BYTES = 64 << 10
_features = msgspec.json.Decoder(dict[str, Any])


class _WholeParser(MultiPartParser):
    """Notes the closing boundary. Without one, Starlette drops the last part and says nothing."""

    spool_max_size = MAX_UPLOAD_BYTES
    ended = False

    def on_end(self) -> None:
        self.ended = True


async def parse_upload(headers: Headers, body: bytes) -> tuple[bytes | None, dict[str, Any]]:
    """Gives the picture, if there is one, and the features."""
    try:
        form = await _form(headers, body)
    except MultiPartException as error:
        raise Unreadable(f"the form is unreadable: {error.message}") from None
    for name in form:
        if name not in ("image", "features") or len(form.getlist(name)) > 1:
            raise Invalid(f"unexpected part {name[:50]!r}: send `image` and `features`, once each", name[:50])
    image, features = form.get("image"), form.get("features") or "{}"
    if isinstance(image, str):
        raise Invalid("image must be a file, as in `curl -F image=@ad.jpg`", "image")
    picture = await image.read() if image else None
    text = await features.read() if isinstance(features, UploadFile) else features.encode()
    await form.close()
    if len(text) > MAX_FEATURES_BYTES:
        raise TooLarge(f"features may have at most {MAX_FEATURES_BYTES} bytes", "features")
    return picture, decode(_features, text, "features")


async def _form(headers: Headers, body: bytes) -> FormData:
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        parser = _WholeParser(headers, _steps(body), max_files=4, max_fields=4, max_part_size=len(body))
        form = await parser.parse()
        if not parser.ended:
            raise Unreadable("the form was cut short: it has no closing boundary")
        return form
    if body and kind != "application/x-www-form-urlencoded":
        raise Unreadable("send multipart/form-data, with the parts `image` and `features`", "Content-Type")
    escaped_bytes = 4 * MAX_FEATURES_BYTES
    return await FormParser(headers, _steps(body), max_fields=4, max_part_size=escaped_bytes).parse()


async def _steps(body: bytes) -> AsyncGenerator[bytes, None]:
    """Lets other requests run while a large form is parsed. The empty step tells the parser to finish."""
    for start in range(0, len(body), _STEP_BYTES):
        yield body[start : start + _STEP_BYTES]
        await asyncio.sleep(0)
    yield b""
