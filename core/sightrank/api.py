"""The HTTP API's messages. The service, its OpenAPI schema and the client all use these."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from sightrank.limits import MAX_BID, MAX_ID_LENGTH, MAX_POSITIONS

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Price = Annotated[float, Meta(ge=0, le=MAX_BID)]
Position = Annotated[int, Meta(ge=0, le=1_000_000)]
FeatureValues = dict[str, Any]
AdStatus = Literal["active", "paused"]
ModelState = Literal["live", "canary", "previous", "rolled back", "refused", "stored"]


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
    # With `list` as its factory, the field would be left out when it is empty.
    paused_ads: list[str] = field(default_factory=lambda: [])  # noqa: PIE807


class ExplanationLine(Struct):
    """One part of an ad's score. `effect` is what it adds to the log-odds, and `pctr` the score so far."""

    name: str
    kind: Literal["base", "request", "ad", "candidate", "correction", "position"]
    effect: float
    pctr: float


class ExplainedResult(Result, kw_only=True):
    """The lines add up to `pctr` or, for a request with `positions`, to the first of `pctr_at`."""

    lines: list[ExplanationLine]


class Explanation(Struct, omit_defaults=True):
    """What scoring would answer, with each ranked ad's score taken apart."""

    model: str
    unknown_ads: list[str]
    deleted_ads: list[str]
    paused_ads: list[str]
    results: list[ExplainedResult]
    profile: Literal["unavailable"] | None = None


class AdRecord(Struct):
    """`visual_ids` and `codebook` are null without a picture, or while no model reads pictures.

    `impressions` and `clicks` count the ad's whole life. The live model's pCTR is multiplied by `correction`.
    """

    ad_id: str
    visual_ids: list[int] | None
    codebook: str | None
    image_sha256: str | None
    features: FeatureValues
    status: AdStatus = "active"
    advertiser: str | None = None
    impressions: int = 0
    clicks: int = 0
    correction: float = 1.0


class AdPage(Struct):
    """Ads in the order of their IDs. `next` is the next page's `after`, or null on the last page."""

    ads: list[AdRecord]
    next: str | None


class AdPatch(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """`features` are merged into the ad's, and a null removes one. What is left out stays as it is."""

    features: FeatureValues | None = None
    status: AdStatus | None = None


class AdChange(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A patch with its ad's ID. It creates an ad that does not exist, unless it only sets a status."""

    ad_id: Id
    features: FeatureValues | None = None
    status: AdStatus | None = None


class AdChanges(Struct, forbid_unknown_fields=True):
    ads: list[AdChange]


class AdChangeResult(Struct, omit_defaults=True, gc=False):
    """A refused change has the HTTP status `code`, the `error` and the `field` that it would get alone."""

    ad_id: str | None
    outcome: Literal["created", "updated", "unchanged", "refused"]
    code: int | None = None
    error: str | None = None
    field: str | None = None


class AdChangeResults(Struct):
    """One result for each change, in their order, and how many of them are refusals."""

    refused: int
    results: list[AdChangeResult]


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


class LiveResults(Struct):
    """A model's results in real traffic. `calibration` is the predicted clicks over the observed ones."""

    impressions: int
    ctr: float | None
    charge: float | None
    calibration: float | None


class StoredModel(Struct):
    """A model with its validation `metrics` and its results `online`. `parent` is its warm start's origin."""

    id: str
    state: ModelState
    live: bool
    share: float
    kind: str
    created: float
    codebook: str | None
    parent: str | None
    metrics: dict[str, Any]
    online: LiveResults


class StoredModels(Struct):
    """Newest first."""

    models: list[StoredModel]


class Readiness(Struct):
    """`device` is where the picture and text encoders run, if this process has any."""

    ready: bool
    model: str | None
    device: str | None


class Problem(Struct):
    error: str
    field: str | None
