"""What a model bundle says of itself, and the names of the files in it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from sightrank.errors import Conflict, NotFound
from sightrank.features.ads import EncoderVersions
from sightrank.features.feature_map import FeatureMap
from sightrank.features.vocabulary import Vocabulary, read_vocabularies
from sightrank.spec import Spec
from sightrank.storage.bundles import Bundle
from sightrank.storage.workspace import Workspace

AD_GRAPH = "ad.onnx"
ROWS_GRAPH = "rows.onnx"
REQUEST_GRAPH = "request.onnx"
TRAITS = "ad_traits"
"""The ad graph's output that histories read; the join reads all its others."""
EMBEDDINGS = "embeddings.npy"
VOCABULARIES = "vocabularies.jsonl"
FILE_ADS = "training/ads.jsonl"
REPORT = "training/report.html"


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """What a model was trained on. It has seen the rows with times in `(since, until]`."""

    rows: int
    daily_rows: float
    since: float | None
    until: float | None
    set_aside: int = 0
    """How many of the last rows at exactly `until` it has not seen, where a log's times are coarse."""
    parent: str | None = None
    refusals: list[str] = []
    broken_span: tuple[float, float] | None = None
    """The times of rows whose click rate the gate found broken."""


class Details(msgspec.Struct, frozen=True, kw_only=True):
    spec: dict[str, Any]
    encoders: EncoderVersions = msgspec.field(name="pins")
    unknown_rows: dict[str, int]
    """Where each vocabulary starts in the embedding table."""
    ad_columns: list[str]
    calibration: dict[str, float]
    metrics: dict[str, Any]
    training: Provenance


@dataclass(frozen=True)
class ModelCard:
    id: str
    created: float
    details: Details
    spec: Spec

    @classmethod
    def of(cls, model_id: str, created: float, tree: dict[str, Any]) -> "ModelCard":
        details = msgspec.convert(tree, Details)
        return cls(model_id, created, details, Spec.model_validate(details.spec))

    @property
    def encoders(self) -> EncoderVersions:
        return self.details.encoders

    def vocabularies(
        self, bundle: Bundle, names: Collection[str], pause: Callable[[], None] = lambda: None
    ) -> dict[str, Vocabulary]:
        inputs = self.spec.inputs
        found = {
            name: Vocabulary(
                self.details.unknown_rows[name],
                inputs[name].type != "category",
                name not in self.spec.features,
            )
            for name in names
        }
        read_vocabularies(bundle.path(VOCABULARIES), found, pause)
        return found

    def feature_map(self, bundle: Bundle, pause: Callable[[], None] = lambda: None) -> FeatureMap:
        return FeatureMap(self.spec, self.vocabularies(bundle, self.details.unknown_rows, pause))


def model_cards(workspace: Workspace, ids: list[str] | None = None) -> list[ModelCard]:
    """Newest first. A model from a newer Sightrank is left out; loading its bundle says why."""
    cards = []
    for listing in workspace.bundles.listings("model", ids):
        try:
            cards.append(ModelCard.of(listing.id, listing.created, listing.details))
        except (ValueError, msgspec.ValidationError):
            continue
    return cards


def model_card(workspace: Workspace, model_id: str | None = None) -> ModelCard:
    """The named model, or else the live one."""
    if not (chosen := model_id or workspace.deployments.current().live):
        raise Conflict(f"no model is live in {workspace.folder} yet; run `sightrank train` first")
    if not (cards := model_cards(workspace, [chosen])):
        raise NotFound(
            f"there is no model {chosen!r} that this version can read; see `sightrank models list`"
        )
    return cards[0]
