"""Decodes a scoring request's JSON, and refuses values that no feature may have, read by a model or not.

The decoder itself vouches for ordinary values, at no cost. Only a request with another is checked in Python.
"""

from typing import Annotated, Any

import msgspec

from sightrank.api import Candidate, ScoreRequest
from sightrank.features.types import Side
from sightrank.limits import MAX_LIST_LENGTH, MAX_TEXT_LENGTH
from sightrank_service.http.wire import check_volume, decode
from sightrank_service.runtime.change_feed import ChangeFeed

_Scalar = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)] | int | float | bool | None
_Ordinary = dict[str, _Scalar | Annotated[list[_Scalar], msgspec.Meta(max_length=MAX_LIST_LENGTH)]]


class _OrdinaryCandidate(Candidate):
    features: _Ordinary | None = None


class _OrdinaryRequest(ScoreRequest):
    candidates: list[_OrdinaryCandidate]  # type: ignore[assignment]
    features: _Ordinary | None = None


_ordinary, _any = msgspec.json.Decoder(_OrdinaryRequest), msgspec.json.Decoder(ScoreRequest)


def decode_request(feed: ChangeFeed, body: bytes) -> ScoreRequest:
    check_volume(body)
    try:
        return _ordinary.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        request = decode(_any, body)

    def check(side: Side, features: dict[str, Any] | None, where: str) -> None:
        try:
            msgspec.convert({"candidates": [], "features": features}, _OrdinaryRequest)
        except msgspec.ValidationError:
            feed.config.declarations.check(side, features or {}, where)

    check("request", request.features, "features")
    for index, candidate in enumerate(request.candidates):
        if candidate.features:
            check("candidate", candidate.features, f"candidates[{index}].features")
    return request
