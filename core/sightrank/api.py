"""The HTTP API's messages. The service, its OpenAPI schema and the client all use these."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sightrank.limits import MAX_BID, MAX_ID_LENGTH, MAX_POSITIONS

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Price = Annotated[float, Meta(ge=0, le=MAX_BID)]
Position = Annotated[int, Meta(ge=0, le=1_000_000)]
FeatureValues = dict[str, Any]


class Candidate(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """An ad that may be shown. Its bid is per click, unless marked `cpm`."""

    ad_id: Id
    bid: Price
    bid_type: Literal["cpc", "cpm"] = "cpc"
    features: FeatureValues | None = None


class ScoreRequest(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    candidates: list[Candidate]
    user_id: Id | None = None
    features: FeatureValues | None = None
    top_k: Annotated[int, Meta(ge=1)] | None = None
    floor_cpm: Price | None = None
    positions: Annotated[list[Position], Meta(min_length=1, max_length=MAX_POSITIONS)] | None = None
    explore: Annotated[float, Meta(ge=0, le=3)] = 0.0


class Result(Struct, omit_defaults=True, gc=False):
    """`pctr` is for the average slot, and `pctr_at` for each of the request's `positions`.

    `pctr_sd` is the standard deviation of `pctr`, for a request with `explore`.
    """

    ad_id: str
    rank: int
    pctr: float
    ecpm: float
    pctr_at: list[float] | None = None
    pctr_sd: float | None = None


class ScoreResponse(Struct, omit_defaults=True, gc=False):
    """`profile` appears only when a stored profile could not be read in time, and was left out."""

    request_id: str
    model: str
    unknown_ads: list[str]
    deleted_ads: list[str]
    results: list[Result]
    profile: Literal["unavailable"] | None = None


class AdRecord(Struct):
    """`visual_ids` and `codebook` are null without a picture, or while no model reads pictures."""

    ad_id: str
    visual_ids: list[int] | None
    codebook: str | None
    image_sha256: str | None
    features: FeatureValues


class LookAlike(Struct):
    ad_id: str
    visual_ids: list[int]
    shared_ids: int
    similarity: float


class LookAlikes(Struct):
    ad_id: str
    similar: list[LookAlike]


class Deleted(Struct):
    deleted: str


class Event(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """`time` is ISO 8601, or epoch seconds or milliseconds; by default, when the event arrives."""

    type: Literal["impression", "click"]
    request_id: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
    ad_id: Id
    user_id: Id | None = None
    time: Annotated[float, Meta(ge=0, le=1e14)] | str | None = None
    position: Position | None = None
    charge: Price | None = None


class EventBatch(Struct, forbid_unknown_fields=True):
    events: list[Event]


class Accepted(Struct):
    accepted: int


class ProfileUpdate(Struct, forbid_unknown_fields=True):
    features: FeatureValues


class Profile(Struct):
    user_id: str
    features: FeatureValues


class FeatureInfo(Struct):
    side: str
    type: str
    use: bool = True


class ModelInfo(Struct):
    """A model, with its validation metrics for all, old and new ads."""

    id: str
    kind: str
    created: float
    share: float
    codebook: str | None
    features: dict[str, FeatureInfo]
    metrics: dict[str, Any]


class Models(Struct):
    live: ModelInfo
    canary: ModelInfo | None


class Readiness(Struct):
    """`device` is where the picture and text encoders run, if this process has any."""

    ready: bool
    model: str | None
    device: str | None


class Problem(Struct):
    error: str
    field: str | None
