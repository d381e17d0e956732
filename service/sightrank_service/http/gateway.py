"""The ASGI entry: checks keys, answers `POST /v1/score` itself, and hands the rest to FastAPI."""

from functools import partial
from time import perf_counter

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sightrank.errors import NotFound, SightrankError
from sightrank.limits import MAX_JSON_BYTES
from sightrank.storage import keys
from sightrank_service.http.access import Access, permit
from sightrank_service.http.bodies import read_body, too_large
from sightrank_service.http.form import MAX_UPLOAD_BYTES
from sightrank_service.http.score_request import decode_request
from sightrank_service.http.shares import Shares
from sightrank_service.http.wire import Answer, problem
from sightrank_service.scoring.engine import Codec
from sightrank_service.service import Service

_SCOPES: dict[str, keys.Scope] = dict.fromkeys(("score", "explain", "events", "users", "models"), "score")
_SCOPES["ads"] = "upload"


class Gateway:
    """Scoring bypasses FastAPI, whose router and validation cost more than scoring a small request does."""

    def __init__(self, service: Service, app: ASGIApp, json_bytes: Shares) -> None:
        self._service = service
        self._app = app
        self._json_bytes = json_bytes
        self._access = Access(service.feed, service.settings.uploads_per_second)
        self._engine, self._metrics = service.engine, service.metrics
        self._codec = Codec(partial(decode_request, service.feed), msgspec.json.Encoder().encode)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = perf_counter()
        if scope["path"] == "/v1/score" and scope["method"] == "POST":
            route = "/v1/score"
            try:
                key = await self._admit(scope, "score")
                message = await receive()
                if not (body := message.get("body")) or message["more_body"]:
                    with self._json_bytes.holding(key) as take:
                        body = await read_body(scope, receive, MAX_JSON_BYTES, take, message)
                answer = Answer(200, await self._engine.submit(body, len(body), self._codec))
            except SightrankError as error:
                answer = problem(error)
            await answer.send(send)
            status = answer.status
        else:
            route, status = await self._delegate(scope, receive, send)
        self._metrics.requests(route, status).inc()
        self._metrics.latency(route).observe(perf_counter() - started)

    async def _admit(self, scope: Scope, resource: str) -> keys.Key:
        headers = dict(scope["headers"])
        authorization = headers.get(b"authorization", b"")
        known = self._access.known_key(authorization) or await self._access.fresh_key(authorization)
        key = permit(known, _SCOPES.get(resource))
        is_upload = resource == "ads" and scope["method"] in ("PUT", "PATCH", "POST")
        service, is_scoring = self._service, resource in ("score", "explain")
        if (is_upload and not service.takes_uploads) or (is_scoring and not service.scores):
            raise NotFound(f"this server runs with --role {service.settings.role}, which has no such route")
        limit = MAX_UPLOAD_BYTES if is_upload else MAX_JSON_BYTES
        if int(headers.get(b"content-length", 0)) > limit:
            raise too_large(limit)
        if is_upload:
            self._access.count_upload(key)
        return key

    async def _delegate(self, scope: Scope, receive: Receive, send: Send) -> tuple[str, int]:
        """Hands a request to FastAPI. Returns its route's pattern, since metrics must hold no IDs."""
        # The path is routed undecoded, so that an ID may hold an escaped slash.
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
