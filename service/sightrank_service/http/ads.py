"""The routes for advertisers."""

import asyncio
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from sightrank.api import AdRecord, Deleted, LookAlikes
from sightrank.encoders import pictures
from sightrank.errors import Invalid, NotFound, TooLarge, Unavailable, Unreadable
from sightrank.limits import MAX_FEATURES_BYTES, MAX_PICTURE_BYTES
from sightrank.storage.ads import Ad
from sightrank_service.ads.look_alikes import look_alikes
from sightrank_service.ads.uploads import ad_record, shown_codebook
from sightrank_service.http.handling import advertiser_of, path_id, reply, service_of
from sightrank_service.http.openapi import PICTURE, UPLOAD_FORM, AdId, described
from sightrank_service.http.wire import BODY_SECONDS, decode

router = APIRouter(prefix="/v1/ads", tags=["Ads"])

_THUMBNAIL_SIZE = 320
_features = msgspec.json.Decoder(dict[str, Any])


@router.put("/{ad_id}", openapi_extra=described(AdRecord, (400, 409, 413, 415, 429)) | UPLOAD_FORM)
async def put_ad(request: Request, ad_id: AdId) -> Response:
    """Replaces an ad, and gives its picture's visual IDs. Needs scope `upload`."""
    ad_id, in_progress = path_id(ad_id, "ad_id"), request.app.state.uploads_in_progress
    if in_progress.locked():
        raise Unavailable("too many uploads are in progress")
    async with in_progress:
        picture, features = await _read_form(request)
        ad = Ad(ad_id, features)
        return reply(await service_of(request).uploads.put(ad, picture, advertiser_of(request)))


@router.get("/{ad_id}", openapi_extra=described(AdRecord, (404,)))
async def get_ad(request: Request, ad_id: AdId) -> Response:
    """An ad's record. Needs scope `upload`."""
    service = service_of(request)

    def read() -> AdRecord:
        ad = service.workspace.ads.get(path_id(ad_id, "ad_id"), advertiser_of(request))
        codebook = shown_codebook(service.feed.config)
        return ad_record(ad, codebook, service.workspace.encodings.of(codebook, ad.image_sha256))

    return reply(await service.in_stores(read))


@router.delete("/{ad_id}", openapi_extra=described(Deleted, (404,)))
async def delete_ad(request: Request, ad_id: AdId) -> Response:
    """Stops an ad from being ranked. Its ID stays its owner's. Needs scope `upload`."""
    service, ad_id = service_of(request), path_id(ad_id, "ad_id")
    await service.change(partial(service.workspace.ads.delete, ad_id, advertiser_of(request)))
    return reply(Deleted(ad_id))


@router.get("/{ad_id}/similar", openapi_extra=described(LookAlikes, (404, 409)))
async def similar_ads(
    request: Request, ad_id: AdId, limit: Annotated[int, Query(ge=1, le=100)] = 10
) -> Response:
    """Ads that share a visual ID with this one, among those that the key may see. Needs scope `upload`."""
    service, ad_id = service_of(request), path_id(ad_id, "ad_id")
    codebook = shown_codebook(service.feed.config)
    search = partial(look_alikes, service.workspace, codebook, ad_id, advertiser_of(request), limit)
    return reply(await service.in_stores(search))


@router.get("/{ad_id}/thumbnail", response_class=Response, openapi_extra=described(PICTURE, (404,)))
async def thumbnail(request: Request, ad_id: AdId) -> Response:
    """A small JPEG of an ad's picture. Needs scope `upload`."""
    workspace = service_of(request).workspace

    def draw() -> bytes:
        if not (sha256 := workspace.ads.get(path_id(ad_id, "ad_id"), advertiser_of(request)).image_sha256):
            raise NotFound("this ad has no picture", "ad_id")
        return pictures.thumbnail(workspace.creatives.read(sha256), _THUMBNAIL_SIZE)

    return Response(await service_of(request).in_stores(draw), media_type="image/jpeg")


async def _read_form(request: Request) -> tuple[bytes | None, dict[str, Any]]:
    """Refuses a body that is not a whole form, since taking it for an empty one would blank the ad."""
    kind = request.headers.get("content-type", "").lower()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            body = await request.body()
    except (TimeoutError, ClientDisconnect):
        raise Unreadable("the upload did not arrive whole") from None
    if not body:
        return None, {}
    if kind.startswith("multipart/form-data"):
        if not body[-16:].rstrip().endswith(b"--"):
            raise Unreadable("the form was cut short: it has no closing boundary")
    elif not kind.startswith("application/x-www-form-urlencoded"):
        raise Unreadable("send multipart/form-data, with the parts `image` and `features`", "Content-Type")
    async with request.form(max_files=4, max_fields=4, max_part_size=MAX_PICTURE_BYTES) as form:
        for name in form:
            if name not in ("image", "features") or len(form.getlist(name)) > 1:
                raise Invalid(
                    f"unexpected part {name[:50]!r}: send `image` and `features`, once each", name[:50]
                )
        image, features = form.get("image"), form.get("features") or "{}"
        if isinstance(image, str):
            raise Invalid("image must be a file, as in `curl -F image=@ad.jpg`", "image")
        picture = await image.read() if image else None
        text = await features.read() if isinstance(features, UploadFile) else features.encode()
    if len(text) > MAX_FEATURES_BYTES:
        raise TooLarge(f"features may have at most {MAX_FEATURES_BYTES} bytes", "features")
    return picture, decode(_features, text, "features")
