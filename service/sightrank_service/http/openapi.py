"""The OpenAPI schema, made from the same types that decode requests."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Path

from sightrank import api
from sightrank.canary import Arm, CanaryReport, Split
from sightrank.estimate import Estimate
from sightrank.limits import MAX_AD_CHANGES, MAX_CANDIDATES, MAX_EVENTS

# The examples of requests name no feature, so that they work with any model. They share an ad and a user.
_AD, _USER = "example-ad", "example-user"
_ANY_ID = "Any text of up to 256 characters, percent-encoded"
AdId = Annotated[str, Path(description=_ANY_ID, examples=[_AD])]
UserId = Annotated[str, Path(description=_ANY_ID, examples=[_USER])]
ModelId = Annotated[str, Path(description="A model's ID, or `live`", examples=["live"])]

PICTURE = {"image/jpeg": {"schema": {"type": "string", "format": "binary"}, "example": "(JPEG bytes)"}}
METRICS = {"text/plain": {"schema": {"type": "string"}, "example": "sightrank_ready_workers 1.0\n"}}
REPORT_PAGE = {"text/html": {"schema": {"type": "string"}, "example": "<!doctype html>..."}}


def _form(parts: dict[str, Any], example: dict[str, str], required: bool) -> dict[str, Any]:
    schema = {"type": "object", "additionalProperties": False, "properties": parts}
    form = {"schema": schema | ({"required": [*parts]} if required else {}), "example": example}
    return {"requestBody": {"required": required, "content": {"multipart/form-data": form}}}


_IMAGE = {"image": {"type": "string", "format": "binary"}}
_FEATURES = {"features": {"type": "string", "description": "A JSON object of ad features", "example": "{}"}}
UPLOAD_FORM = _form(_IMAGE | _FEATURES, {"features": "{}"}, required=False)
PICTURE_FORM = _form(_IMAGE, {"image": "(a picture's bytes)"}, required=True)

_REFERENCE = "#/components/schemas/{name}"
_MODEL, _CODEBOOK = "model-20270102-093000-5f2a", "codebook-20270102-092700-c41e"
_CANARY = "model-20270102-101200-b7d3"
_REQUEST = "20270102101500a3f09c2b77d1-0"
_INFO = {
    "id": _MODEL,
    "kind": "factorized",
    "created": 1798882200.0,
    "codebook": _CODEBOOK,
    "features": {"genres": {"side": "ad", "type": "tags"}},
    "metrics": {"new": {"rows": 8000, "auc": 0.79, "gauc": 0.7, "logloss": 0.52, "calibration": 1.0}},
}
_RECORD = {
    "ad_id": _AD,
    "visual_ids": [88, 145, 251, 86, 87],
    "codebook": _CODEBOOK,
    "image_sha256": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
    "features": {"genres": ["Drama"]},
    "status": "active",
    "advertiser": "acme",
    "impressions": 5200,
    "clicks": 161,
    "correction": 1.08,
}
_RANKED = {"model": _MODEL, "unknown_ads": [], "deleted_ads": [], "paused_ads": []}
_BEST = {"ad_id": _AD, "rank": 1, "pctr": 0.031, "ecpm": 12.4}
_LINES = [
    api.ExplanationLine("base", "base", -3.892, 0.02),
    api.ExplanationLine("picture", "ad", 0.521, 0.0332),
    api.ExplanationLine("device", "request", -0.169, 0.0282),
    api.ExplanationLine("live correction", "correction", 0.098, 0.031),
    api.ExplanationLine("position", "position", 0.0, 0.031),
]
_STORED = {name: value for name, value in _INFO.items() if name != "features"} | {
    "state": "live",
    "live": True,
    "share": 1.0,
    "parent": None,
    "online": {"impressions": 52000, "ctr": 0.031, "charge": 498.2, "calibration": 1.02},
}
_CANARY_REPORT = CanaryReport(
    verdict="better",
    summary="The canary is better: its CTR differs by +10.0% (+3.0% to +17.0%).",
    notes=["No event has had a charge, so the verdict goes by CTR."],
    measure="ctr",
    since=1798885800.0,
    live=Arm(_MODEL, 0.5, 40_000, 100_000, 1, 100_000, 3_000, 0.0, Estimate(0.03, 0.0285, 0.0315), None),
    canary=Arm(_CANARY, 0.5, 40_000, 100_000, 1, 100_000, 3_300, 0.0, Estimate(0.033, 0.0315, 0.0345), None),
    split=Split(0.5, 0.5, is_even=True),
    ctr_change=Estimate(0.1, 0.03, 0.17),
    revenue_per_request_change=None,
    more_requests=None,
)
_EXAMPLES: dict[type, Any] = {
    api.ScoreRequest: {
        "user_id": _USER,
        "features": {},
        "top_k": 2,
        "candidates": [{"ad_id": _AD, "bid": 0.4}, {"ad_id": "a2", "bid": 9.0, "bid_type": "cpm"}],
    },
    api.ScoreResponse: {"request_id": _REQUEST}
    | _RANKED
    | {"results": [_BEST, {"ad_id": "a2", "rank": 2, "pctr": 0.012, "ecpm": 9.0}]},
    api.Explanation: _RANKED | {"results": [_BEST | {"lines": msgspec.to_builtins(_LINES)}]},
    api.AdRecord: _RECORD,
    api.AdPage: {"ads": [_RECORD], "next": None},
    api.AdPatch: {"features": {}, "status": "paused"},
    api.AdChanges: {"ads": [{"ad_id": _AD, "features": {}, "status": "active"}]},
    api.AdChangeResults: {"refused": 0, "results": [{"ad_id": _AD, "outcome": "created"}]},
    api.LookAlikes: {
        "ad_id": _AD,
        "similar": [{"ad_id": "a7", "visual_ids": [88, 145, 3, 86, 12], "shared_ids": 3, "similarity": 0.91}],
    },
    api.Deleted: {"deleted": _AD},
    api.EventBatch: {
        "events": [
            {"type": "impression", "request_id": _REQUEST, "ad_id": _AD, "position": 1},
            {"type": "click", "request_id": _REQUEST, "ad_id": _AD, "user_id": _USER, "charge": 0.31},
        ]
    },
    api.Accepted: {"accepted": 2},
    api.ProfileUpdate: {"features": {}},
    api.Profile: {"user_id": _USER, "features": {"clicked_genres": ["Drama", "War"]}},
    api.Models: {"live": _INFO | {"share": 0.95}, "canary": _INFO | {"id": _CANARY, "share": 0.05}},
    api.StoredModels: {"models": [_STORED]},
    CanaryReport: msgspec.to_builtins(_CANARY_REPORT),
    api.Readiness: {"ready": True, "model": _MODEL, "device": "cpu"},
    api.Problem: {"error": "candidates[0].bid: Expected `float` >= 0.0", "field": "candidates[0].bid"},
}
_MEANINGS = {
    200: "Done",
    400: "Unreadable",
    401: "No valid key",
    403: "Wrong scope, or someone else's ad ID",
    404: "Not found",
    409: "No model or codebook yet",
    413: "Too large",
    415: "Not a picture that is accepted",
    422: "Invalid",
    429: "Over the key's upload rate",
    503: "Try again after Retry-After seconds",
}

Content = type | dict[str, Any]


def _content(kind: Content) -> dict[str, Any]:
    if isinstance(kind, dict):
        return kind
    schema = {"$ref": _REFERENCE.format(name=kind.__name__)}
    return {"application/json": {"schema": schema, "example": _EXAMPLES[kind]}}


def _responses(kind: Content, *statuses: int) -> dict[str, Any]:
    return {str(status): {"description": _MEANINGS[status], "content": _content(kind)} for status in statuses}


def _answers(responses: dict[str, Any]) -> dict[str, Any]:
    """Holds an operation's responses for `complete_schema`, as text, since FastAPI would drop their nulls."""
    return {"x-responses": json.dumps(responses)}


def open_route(kind: Content, *statuses: int) -> dict[str, Any]:
    return _answers(_responses(kind, *statuses))


def described(response: Content, errors: Sequence[int] = (), body: type | None = None) -> dict[str, Any]:
    problems = _responses(api.Problem, *sorted({401, 403, 422, 503, *errors}))
    operation: dict[str, Any] = {"security": [{"key": []}]} | _answers(_responses(response, 200) | problems)
    return operation | ({"requestBody": {"required": True, "content": _content(body)}} if body else {})


def complete_schema(app: FastAPI) -> None:
    """Adds the raw scoring route, and puts the real responses in place of those that FastAPI infers."""
    schema = app.openapi()
    score = described(api.ScoreResponse, (400, 409, 413), api.ScoreRequest) | {
        "tags": ["Scoring"],
        "summary": "Score",
        "operationId": "score",
        "description": "Ranks candidates by eCPM: 1000 × pCTR × bid, or a CPM bid. Needs scope `score`.",
    }
    schema["paths"] = {"/v1/score": {"post": score}} | schema["paths"]
    for operations in schema["paths"].values():
        for operation in operations.values():
            operation["responses"] = json.loads(operation.pop("x-responses"))
    _, types = msgspec.json.schema_components(_EXAMPLES, ref_template=_REFERENCE)
    types["ScoreRequest"]["properties"]["candidates"]["maxItems"] = MAX_CANDIDATES
    types["EventBatch"]["properties"]["events"]["maxItems"] = MAX_EVENTS
    types["AdChanges"]["properties"]["ads"]["maxItems"] = MAX_AD_CHANGES
    bearer = {"type": "http", "scheme": "bearer"}
    schema["components"] = {"schemas": types, "securitySchemes": {"key": bearer}}
    app.openapi = lambda: schema  # type: ignore[method-assign]
