"""The routes for ad servers, other than scoring: events and users."""

from functools import partial

from fastapi import APIRouter, Request, Response

from sightrank import api
from sightrank.errors import NotFound
from sightrank.features.vocabulary import token
from sightrank.limits import MAX_FEATURES_BYTES
from sightrank_service.http.handling import json_body, path_id, reply, service_of
from sightrank_service.http.openapi import UserId, described

router = APIRouter(prefix="/v1")


@router.post("/events", tags=["Events"], openapi_extra=described(api.Accepted, (400, 413), api.EventBatch))
async def post_events(request: Request) -> Response:
    """Takes impressions and clicks, in any order and with any repeats. Needs scope `score`."""
    service, events = service_of(request), (await json_body(request, api.EventBatch)).events
    await service.add_events(events)
    return reply(api.Accepted(len(events)))


@router.put(
    "/users/{user_id}", tags=["Users"], openapi_extra=described(api.Profile, (400, 413), api.ProfileUpdate)
)
async def put_user(request: Request, user_id: UserId) -> Response:
    """Replaces a user's stored request features. Needs scope `score`."""
    service, user_id = service_of(request), _user(user_id)
    features = (await json_body(request, api.ProfileUpdate, MAX_FEATURES_BYTES)).features
    service.feed.config.declarations.check("request", features)
    await service.change(partial(service.workspace.users.put, user_id, features))
    return reply(api.Profile(user_id, features))


@router.get("/users/{user_id}", tags=["Users"], openapi_extra=described(api.Profile, (404,)))
async def get_user(request: Request, user_id: UserId) -> Response:
    """A user's stored features. Needs scope `score`."""
    service, user_id = service_of(request), _user(user_id)
    if (features := await service.in_stores(partial(service.workspace.users.get, user_id))) is None:
        raise NotFound("this user has no profile", "user_id")
    return reply(api.Profile(user_id, features))


@router.delete("/users/{user_id}", tags=["Users"], openapi_extra=described(api.Deleted))
async def delete_user(request: Request, user_id: UserId) -> Response:
    """Removes any profile, and keeps the user out of later logs and models. Needs scope `score`."""
    service, user_id = service_of(request), _user(user_id)
    await service.change(partial(service.workspace.users.erase, user_id))
    return reply(api.Deleted(user_id))


def _user(escaped: str) -> str:
    return token(path_id(escaped, "user_id"))
