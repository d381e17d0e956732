"""The routes for advertisers."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from sightrank.api import AdRecord, Deleted, LookAlikes
from sightrank.errors import NotFound
from sightrank.storage.ads import Ad
from sightrank_service.ads.look_alikes import look_alikes
from sightrank_service.ads.uploads import ad_record, shown_codebook
from sightrank_service.http.bodies import read_body
from sightrank_service.http.form import MAX_UPLOAD_BYTES, parse_upload
from sightrank_service.http.handling import advertiser_of, path_id, reply, service_of
from sightrank_service.http.openapi import PICTURE, UPLOAD_FORM, AdId, described

router = APIRouter(prefix="/v1/ads", tags=["Ads"])


@router.put("/{ad_id}", openapi_extra=described(AdRecord, (400, 409, 413, 415, 429)) | UPLOAD_FORM)
async def put_ad(request: Request, ad_id: AdId) -> Response:
    """Replaces an ad, and gives its picture's visual IDs. Needs scope `upload`."""
    ad_id, state, key = path_id(ad_id, "ad_id"), request.app.state, request.scope["key"]
    with state.upload_bytes.holding(key) as take_bytes, state.uploads.holding(key) as take_uploads:
        reading = read_body(request.scope, request.receive, MAX_UPLOAD_BYTES, take_bytes)
        picture, features = await parse_upload(request.headers, await reading)
        take_uploads(1)  # only now, so that an upload that stalls holds nothing but its bytes
        return reply(await service_of(request).uploads.put(Ad(ad_id, features), picture, key.advertiser))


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
    service, ad_id = service_of(request), path_id(ad_id, "ad_id")
    ad = await service.in_stores(partial(service.workspace.ads.get, ad_id, advertiser_of(request)))
    if not ad.image_sha256:
        raise NotFound("this ad has no picture", "ad_id")
    return Response(await request.app.state.thumbnails.of(ad.image_sha256), media_type="image/jpeg")
