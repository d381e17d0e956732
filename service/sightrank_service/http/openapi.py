"""The OpenAPI schema, made from the same types that decode requests."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Path

from sightrank import api
from sightrank.limits import MAX_CANDIDATES, MAX_EVENTS

_ANY_ID = "Any text of up to 256 characters, percent-encoded"
AdId = Annotated[str, Path(description=_ANY_ID, examples=["a1"])]
UserId = Annotated[str, Path(description=_ANY_ID, examples=["u42"])]

PICTURE = {"image/jpeg": {"schema": {"type": "string", "format": "binary"}, "example": "(JPEG bytes)"}}
METRICS = {"text/plain": {"schema": {"type": "string"}, "example": "sightrank_ready_workers 1.0\n"}}
_FORM_PARTS = {
    "image": {"type": "string", "format": "binary"},
    "features": {"type": "string", "description": "A JSON object of ad features"},
}
_FORM = {
    "schema": {"type": "object", "additionalProperties": False, "properties": _FORM_PARTS},
    "example": {"features": '{"genres": ["Drama"]}'},
}
UPLOAD_FORM = {"requestBody": {"content": {"multipart/form-data": _FORM}}}

_REFERENCE = "#/components/schemas/{name}"
_MODEL, _CODEBOOK = "model-20270102-093000-5f2a", "codebook-20270102-092700-c41e"
_REQUEST = "20270102101500a3f09c2b77d1-0"
_GENRES = {"clicked_genres": ["Drama", "War"]}
_INFO = {
    "id": _MODEL,
    "kind": "factorized",
    "created": 1798882200.0,
    "codebook": _CODEBOOK,
    "features": {"genres": {"side": "ad", "type": "tags"}},
    "metrics": {"new": {"rows": 8000, "auc": 0.79, "gauc": 0.7, "logloss": 0.52, "calibration": 1.0}},
}
_EXAMPLES: dict[type, Any] = {
    api.ScoreRequest: {
        "user_id": "u42",
        "features": _GENRES,
        "top_k": 2,
        "candidates": [{"ad_id": "a1", "bid": 0.4}, {"ad_id": "a2", "bid": 9.0, "bid_type": "cpm"}],
    },
    api.ScoreResponse: {
        "request_id": _REQUEST,
        "model": _MODEL,
        "unknown_ads": [],
        "deleted_ads": [],
        "results": [
            {"ad_id": "a1", "rank": 1, "pctr": 0.031, "ecpm": 12.4},
            {"ad_id": "a2", "rank": 2, "pctr": 0.012, "ecpm": 9.0},
        ],
    },
    api.AdRecord: {
        "ad_id": "a1",
        "visual_ids": [88, 145, 251, 86, 87],
        "codebook": _CODEBOOK,
        "image_sha256": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
        "features": {"genres": ["Drama"]},
    },
    api.LookAlikes: {
        "ad_id": "a1",
        "similar": [{"ad_id": "a7", "visual_ids": [88, 145, 3, 86, 12], "shared_ids": 3, "similarity": 0.91}],
    },
    api.Deleted: {"deleted": "a1"},
    api.EventBatch: {
        "events": [
            {"type": "impression", "request_id": _REQUEST, "ad_id": "a1", "position": 1},
            {"type": "click", "request_id": _REQUEST, "ad_id": "a1", "user_id": "u42", "charge": 0.31},
        ]
    },
    api.Accepted: {"accepted": 2},
    api.ProfileUpdate: {"features": _GENRES},
    api.Profile: {"user_id": "u42", "features": _GENRES},
    api.Models: {"live": _INFO | {"share": 0.95}, "canary": _INFO | {"share": 0.05}},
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


def open_route(kind: Content, *statuses: int) -> dict[str, Any]:
    return {"x-responses": _responses(kind, *statuses)}


def described(response: Content, errors: Sequence[int] = (), body: type | None = None) -> dict[str, Any]:
    problems = _responses(api.Problem, *sorted({401, 403, 422, 503, *errors}))
    operation = {"security": [{"key": []}], "x-responses": _responses(response, 200) | problems}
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
            operation["responses"] = operation.pop("x-responses")
    _, types = msgspec.json.schema_components(_EXAMPLES, ref_template=_REFERENCE)
    types["ScoreRequest"]["properties"]["candidates"]["maxItems"] = MAX_CANDIDATES
    types["EventBatch"]["properties"]["events"]["maxItems"] = MAX_EVENTS
    bearer = {"type": "http", "scheme": "bearer"}
    schema["components"] = {"schemas": types, "securitySchemes": {"key": bearer}}
    app.openapi = lambda: schema  # type: ignore[method-assign]
