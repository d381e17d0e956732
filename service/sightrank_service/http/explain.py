"""The route that explains scores."""

from fastapi import APIRouter, Request, Response

from sightrank import api
from sightrank_service.http.handling import json_bytes, reply, service_of
from sightrank_service.http.openapi import described
from sightrank_service.http.score_request import decode_request

router = APIRouter(prefix="/v1", tags=["Scoring"])


@router.post("/explain", openapi_extra=described(api.Explanation, (400, 409, 413), api.ScoreRequest))
async def explain(request: Request) -> Response:
    """Says what each feature added to each ad's score. It is not recorded. Needs scope `score`."""
    service = service_of(request)
    return reply(await service.explainer.explain(decode_request(service.feed, await json_bytes(request))))
