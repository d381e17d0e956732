"""The open routes: health, readiness and metrics. They show no user's data."""

from fastapi import APIRouter, Request, Response

from sightrank.api import Readiness
from sightrank_service.http.handling import reply, service_of
from sightrank_service.http.openapi import METRICS, open_route

router = APIRouter(tags=["Operations"])


def _readiness(request: Request) -> Readiness:
    service = service_of(request)
    live = service.engine.router.serving.live
    return Readiness(service.ready, live.model.id if live else None, service.uploads.encoders.device)


@router.get("/healthz", openapi_extra=open_route(Readiness, 200))
async def healthz(request: Request) -> Response:
    """200 for as long as the process answers."""
    return reply(_readiness(request))


@router.get("/readyz", openapi_extra=open_route(Readiness, 200, 503))
async def readyz(request: Request) -> Response:
    """200 while this process should get traffic. An outage of a store does not change that."""
    readiness = _readiness(request)
    return reply(readiness, 200 if readiness.ready else 503)


@router.get("/metrics", response_class=Response, openapi_extra=open_route(METRICS, 200))
async def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over this server's workers."""
    return Response(service_of(request).metrics.render(), media_type="text/plain; version=0.0.4")
