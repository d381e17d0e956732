"""The routes that describe models. They cover all advertisers, whose keys never have their scope."""

from functools import partial

from fastapi import APIRouter, Request, Response

from sightrank import api
from sightrank.canary import CanaryReport
from sightrank.errors import Conflict, NotFound
from sightrank.registry.model_card import REPORT, ModelCard
from sightrank_service.feedback.stored_models import stored_models
from sightrank_service.http.handling import reply, service_of
from sightrank_service.http.openapi import REPORT_PAGE, ModelId, described
from sightrank_service.scoring.router import NO_LIVE_MODEL

router = APIRouter(prefix="/v1/models", tags=["Models"])

_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"


@router.get("", openapi_extra=described(api.Models, (409,)))
async def get_models(request: Request) -> Response:
    """The live model and any canary, with their features and validation metrics. Needs scope `score`."""
    config = service_of(request).feed.config
    deployed = config.deployment
    if not (live := config.cards.get(deployed.live or "")):
        raise Conflict(NO_LIVE_MODEL)
    canary, share = config.cards.get(deployed.canary or ""), deployed.canary_share
    return reply(api.Models(_info(live, 1 - share), _info(canary, share) if canary else None))


@router.get("/stored", openapi_extra=described(api.StoredModels))
async def get_stored_models(request: Request) -> Response:
    """Every model, with its state, validation metrics and live results. Needs scope `score`."""
    service = service_of(request)
    return reply(api.StoredModels(await service.in_stores(partial(stored_models, service.workspace))))


@router.get("/canary", openapi_extra=described(CanaryReport, (409,)))
async def get_canary_report(request: Request) -> Response:
    """The canary against the live model, with intervals and a verdict. Needs scope `score`."""
    service = service_of(request)
    if not (await service.in_stores(service.workspace.deployments.current)).canary:
        raise Conflict("no canary is running")
    return reply(await request.app.state.canary_reports.report())


@router.get("/{model_id}/report", response_class=Response, openapi_extra=described(REPORT_PAGE, (404, 409)))
async def get_training_report(request: Request, model_id: ModelId) -> Response:
    """A model's training report, as one HTML file that needs nothing else. Needs scope `score`."""
    service = service_of(request)
    config = service.feed.config
    wanted = config.deployment.live if model_id == "live" else model_id
    if not (card := config.cards.get(wanted or "")):
        raise NotFound("there is no such model; see GET /v1/models/stored", "model_id")

    def read() -> bytes:
        return service.workspace.bundles.open(card.id).path(REPORT).read_bytes()

    headers = {"content-security-policy": _REPORT_POLICY}
    return Response(await service.in_stores(read), headers=headers, media_type="text/html")


def _info(card: ModelCard, share: float) -> api.ModelInfo:
    features = {
        name: api.FeatureInfo(each.side, each.type, each.use) for name, each in card.schema.features.items()
    }
    codebook, metrics = card.encoders.codebook, card.details.metrics
    return api.ModelInfo(card.id, card.kind, card.created, share, codebook, features, metrics)
