"""The ASGI entry: checks keys, answers `POST /v1/score` itself, and hands the rest to FastAPI."""

from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sightrank.errors import NotFound, SightrankError
from sightrank.limits import MAX_FEATURES_BYTES, MAX_JSON_BYTES, MAX_PICTURE_BYTES
from sightrank.storage import keys
from sightrank_service.http.access import Access, permit
from sightrank_service.http.wire import BodyReader, problem, too_large
from sightrank_service.scoring.engine import Scoring
from sightrank_service.service import Service

MAX_UPLOAD_BYTES = MAX_PICTURE_BYTES + 2 * MAX_FEATURES_BYTES

_SCOPES: dict[str, keys.Scope] = {
    "score": "score",
    "events": "score",
    "users": "score",
    "models": "score",
    "ads": "upload",
}


class Gateway:
    """FastAPI's router and validation would cost more than scoring a small request does."""

    def __init__(self, service: Service, app: ASGIApp, bodies: BodyReader) -> None:
        self._service = service
        self._app = app
        self._bodies = bodies
        self._access = Access(service.feed, service.settings.uploads_per_second)
        self._scoring = Scoring(service)
        self._instruments = service.instruments

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = perf_counter()
        if scope["path"] == "/v1/score" and scope["method"] == "POST":
            route = "/v1/score"
            try:
                await self._admit(scope, "score")
                message = await receive()
                body = message.get("body", b"")
                answer = await self._scoring.answer(
                    await self._bodies.rest(body, receive) if message.get("more_body") else body
                )
            except SightrankError as error:
                answer = problem(error)
            await answer.send(send)
            status = answer.status
        else:
            route, status = await self._delegate(scope, receive, send)
        self._instruments.requests.add(1, route, str(status))
        self._instruments.latency.add(perf_counter() - started, route)

    async def _admit(self, scope: Scope, resource: str) -> keys.Key:
        headers = dict(scope["headers"])
        authorization = headers.get(b"authorization", b"")
        known = self._access.known_key(authorization) or await self._access.fresh_key(authorization)
        key = permit(known, _SCOPES.get(resource))
        is_upload = resource == "ads" and scope["method"] == "PUT"
        if (is_upload and not self._service.takes_uploads) or (
            resource == "score" and not self._service.scores
        ):
            raise NotFound(
                f"this server runs with --role {self._service.settings.role}, which has no such route"
            )
        limit = MAX_UPLOAD_BYTES if is_upload else MAX_JSON_BYTES
        if int(headers.get(b"content-length", 0)) > limit:
            raise too_large(limit)
        if is_upload:
            self._access.count_upload(key)
        return key

    async def _delegate(self, scope: Scope, receive: Receive, send: Send) -> tuple[str, int]:
        """Returns the route's pattern, never its path: metrics must hold no IDs."""
        # Routed as it was sent, an ID may hold an escaped slash.
        scope["path"] = scope["raw_path"].decode("ascii")
        if scope["path"].startswith("/v1/"):
            resource = scope["path"].split("/")[2]
            try:
                scope["key"] = await self._admit(scope, resource)
            except SightrankError as error:
                await problem(error).send(send)
                return f"/v1/{resource}" if resource in _SCOPES else "other", error.status
        status = 500

        async def observe(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        await self._app(scope, receive, observe)
        return getattr(scope.get("route"), "path", "other"), status
