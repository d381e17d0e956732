"""The routes for advertisers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from sightrank import api
from sightrank.errors import Invalid, NotFound
from sightrank.limits import MAX_ADS_IN_A_PAGE, MAX_FEATURES_BYTES, MAX_JSON_BYTES
from sightrank.storage.ads import Ad
from sightrank_service.ads.look_alikes import look_alikes
from sightrank_service.ads.uploads import shown_codebook
from sightrank_service.http.ad_changes import decode_changes, patch_of, results_of
from sightrank_service.http.bodies import read_body
from sightrank_service.http.form import MAX_UPLOAD_BYTES, parse_upload
from sightrank_service.http.handling import advertiser_of, path_id, reply, service_of
from sightrank_service.http.openapi import PICTURE, PICTURE_FORM, UPLOAD_FORM, AdId, described
from sightrank_service.http.wire import decode

router = APIRouter(prefix="/v1/ads", tags=["Ads"])

_NO_NUL = r"^[^\x00]*$"
_WRITE_ERRORS = (400, 409, 413, 429)
_patch = msgspec.json.Decoder(api.AdPatch)


@router.get("", openapi_extra=described(api.AdPage))
async def list_ads(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=MAX_ADS_IN_A_PAGE)] = 100,
    after: Annotated[str, Query(pattern=_NO_NUL, description="The last page's `next`")] = "",
    status: api.AdStatus | None = None,
    advertiser: Annotated[str | None, Query(pattern=_NO_NUL)] = None,
) -> Response:
    """The ads that the key may see, a page at a time, in the order of their IDs. Needs scope `upload`."""
    service = service_of(request)
    read = partial(service.records.page, advertiser_of(request), advertiser or None, status, after, limit)
    return reply(await service.in_stores(read))


@router.post("", openapi_extra=described(api.AdChangeResults, _WRITE_ERRORS, api.AdChanges))
async def change_ads(request: Request) -> Response:
    """Patches or creates many ads, and gives a result for each. Needs scope `upload`."""
    async with _upload(request, MAX_JSON_BYTES) as body:
        ad_ids, patches = await asyncio.to_thread(decode_changes, body)
        outcomes = await service_of(request).uploads.patch_many(patches, advertiser_of(request))
    return reply(await asyncio.to_thread(results_of, ad_ids, outcomes))


@router.put("/{ad_id}", openapi_extra=described(api.AdRecord, (*_WRITE_ERRORS, 415)) | UPLOAD_FORM)
async def put_ad(request: Request, ad_id: AdId) -> Response:
    """Replaces an ad's picture and features, and gives its visual IDs. Needs scope `upload`."""
    ad_id = path_id(ad_id, "ad_id")
    async with _upload(request, MAX_UPLOAD_BYTES) as body:
        picture, features = await parse_upload(request.headers, body)
        ad = await service_of(request).uploads.put(Ad(ad_id, features), picture, advertiser_of(request))
    return await _record(request, ad)


@router.put(
    "/{ad_id}/image", openapi_extra=described(api.AdRecord, (*_WRITE_ERRORS, 404, 415)) | PICTURE_FORM
)
async def put_image(request: Request, ad_id: AdId) -> Response:
    """Replaces an ad's picture, and keeps its features. Needs scope `upload`."""
    ad_id = path_id(ad_id, "ad_id")
    async with _upload(request, MAX_UPLOAD_BYTES) as body:
        picture, features = await parse_upload(request.headers, body)
        if picture is None or features:
            raise Invalid("send the part `image`, and no other", "features" if features else "image")
        ad = await service_of(request).uploads.put_picture(ad_id, picture, advertiser_of(request))
    return await _record(request, ad)


@router.patch("/{ad_id}", openapi_extra=described(api.AdRecord, (*_WRITE_ERRORS, 404), api.AdPatch))
async def patch_ad(request: Request, ad_id: AdId) -> Response:
    """Sets or removes some of an ad's features, or pauses or resumes it. Needs scope `upload`."""
    ad_id = path_id(ad_id, "ad_id")
    async with _upload(request, 2 * MAX_FEATURES_BYTES) as body:
        patch = patch_of(ad_id, decode(_patch, body))
        ad = await service_of(request).uploads.patch(patch, advertiser_of(request))
    return await _record(request, ad)


@router.get("/{ad_id}", openapi_extra=described(api.AdRecord, (404,)))
async def get_ad(request: Request, ad_id: AdId) -> Response:
    """An ad's record. Needs scope `upload`."""
    service, ad_id = service_of(request), path_id(ad_id, "ad_id")
    return reply(await service.in_stores(partial(service.records.get, ad_id, advertiser_of(request))))


@router.delete("/{ad_id}", openapi_extra=described(api.Deleted, (404,)))
async def delete_ad(request: Request, ad_id: AdId) -> Response:
    """Stops an ad from being ranked. Its ID stays its owner's. Needs scope `upload`."""
    service, ad_id = service_of(request), path_id(ad_id, "ad_id")
    await service.change(partial(service.workspace.ads.delete, ad_id, advertiser_of(request)))
    return reply(api.Deleted(ad_id))


@router.get("/{ad_id}/similar", openapi_extra=described(api.LookAlikes, (404, 409)))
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
    service, ad_id = service_of(request), path_id(ad_id, "ad_id")
    ad = await service.in_stores(partial(service.workspace.ads.get, ad_id, advertiser_of(request)))
    if not ad.image_sha256:
        raise NotFound("this ad has no picture", "ad_id")
    return Response(await request.app.state.thumbnails.of(ad.image_sha256), media_type="image/jpeg")


@asynccontextmanager
async def _upload(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Reads a write's body, and holds the key's shares of the bytes and the uploads until it is stored."""
    state, key = request.app.state, request.scope["key"]
    with state.upload_bytes.holding(key) as take_bytes, state.uploads.holding(key) as take_uploads:
        body = await read_body(request.scope, request.receive, limit, take_bytes)
        take_uploads(1)  # only now, so that an upload that stalls holds nothing but its bytes
        yield body


async def _record(request: Request, ad: Ad) -> Response:
    service = service_of(request)
    [record] = await service.in_stores(partial(service.records.of, [ad]))
    return reply(record)
