"""A scoring request, checked and laid out in columns."""

from typing import Any

from msgspec import Struct

from sightrank.api import ScoreRequest
from sightrank.errors import TooLarge
from sightrank.features.vocabulary import token
from sightrank.limits import MAX_CANDIDATES
from sightrank.registry.declarations import Declarations


class Query(Struct, gc=False):
    request: ScoreRequest
    user_id: str | None
    features: dict[str, Any]
    ad_ids: list[str]
    bids: list[float]
    cpm_indices: list[int]
    has_candidate_features: bool


def parse(request: ScoreRequest, declarations: Declarations) -> Query:
    candidates = request.candidates
    if len(candidates) > MAX_CANDIDATES:
        raise TooLarge(f"a request may have at most {MAX_CANDIDATES} candidates", "candidates")
    if request.features:
        declarations.check_names("request", request.features)
    ad_ids: list[Any] = [candidate.ad_id for candidate in candidates]
    try:
        "".join(ad_ids)  # the quickest way to learn that none is a number
    except TypeError:
        ad_ids = [*map(str, ad_ids)]
    cpm_indices, has_features = [], False
    if [c for c in candidates if c.features is not None or c.bid_type == "cpm"]:
        for index, candidate in enumerate(candidates):
            if candidate.bid_type == "cpm":
                cpm_indices.append(index)
            if candidate.features:
                declarations.check_names("candidate", candidate.features, f"candidates[{index}].features")
                has_features = True
    bids = [candidate.bid for candidate in candidates]
    user_id = token(request.user_id) or None
    return Query(request, user_id, request.features or {}, ad_ids, bids, cpm_indices, has_features)
