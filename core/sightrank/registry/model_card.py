"""A model's card, which describes it without its weights, and the names of the files in its bundle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from safetensors import safe_open

from sightrank.arrays import sigmoid
from sightrank.errors import Conflict, NotFound
from sightrank.features.ads import EncoderVersions
from sightrank.features.pairs import Pairs
from sightrank.features.schema import Schema
from sightrank.features.types import TYPES
from sightrank.features.vocabulary import Vocabulary, read_vocabularies
from sightrank.graphs import Graph
from sightrank.registry.ad_priors import DEFAULT_STRENGTH, AdPriors
from sightrank.registry.signatures import Signature, SignedGraph
from sightrank.storage.bundles import Bundle, Kind, Listing
from sightrank.storage.workspace import Workspace

AD_GRAPH = "ad.onnx"
ROWS_GRAPH = "rows.onnx"
REQUEST_GRAPH = "request.onnx"
EMBEDDINGS = "embeddings.npy"
AD_CLICKS = "ad_clicks.npy"
VOCABULARIES = "vocabularies.jsonl"
FILE_ADS = "training/ads.jsonl"
CHECKPOINT = "training/checkpoint.safetensors"
REPORT = "training/report.html"


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """What a model was trained on. It has seen the rows with times in `(since, until]`."""

    rows: int
    daily_rows: float
    since: float | None
    until: float | None
    set_aside: int = 0
    """How many of the rows at exactly `until` it has not seen, where a log's times are coarse."""
    log_rows: int | None = None
    """How many rows up to `until` its log had. Any more that a later log has there came late."""
    parent: str | None = None
    added_features: list[str] = []
    """Those that warm starts have added, and which older logs therefore lack."""
    refusals: list[str] = []
    broken_span: tuple[float, float] | None = None
    """The times of rows whose click rate the gate found broken."""


class Details(msgspec.Struct, frozen=True, kw_only=True):
    """A model's part of its manifest. Fields that a newer trainer adds are ignored."""

    spec: dict[str, Any]
    signatures: dict[str, Signature] = {}
    """By graph. Format 1 has none."""
    encoders: EncoderVersions = msgspec.field(name="pins")  # its name in every stored manifest
    unknown_rows: dict[str, int]
    """Where each vocabulary starts in the embedding table."""
    ad_columns: list[str]
    parts: tuple[str, ...] = ()
    """The optional parts that validation chose."""
    calibration: dict[str, float]
    position_effects: dict[int, float] = {}
    """What each position seen in training adds to the average slot's logit."""
    new_ad_strength: float = DEFAULT_STRENGTH
    """How many clicks the model's guess at a new ad is worth."""
    metrics: dict[str, Any]
    training: Provenance


@dataclass(frozen=True)
class ModelCard:
    id: str
    created: float
    details: Details
    schema: Schema

    @classmethod
    def of(cls, listing: Listing) -> "ModelCard":
        """Skips the spec keys and feature types that this version lacks, so a newer trainer may add them."""
        details = msgspec.convert(listing.details, Details, str_keys=True)
        features = {name: each for name, each in details.spec["features"].items() if each["type"] in TYPES}
        schema = Schema.model_validate(details.spec | {"features": features}, extra="ignore")
        return cls(listing.id, listing.created, details, schema)

    @property
    def encoders(self) -> EncoderVersions:
        return self.details.encoders

    @property
    def kind(self) -> str:
        return str(self.details.spec["model"]["kind"])

    def added_by(self, schema: Schema) -> list[str]:
        """The features of a warm start with this schema that its first model did not have."""
        earlier = set(self.schema.names()) - set(self.details.training.added_features)
        return [name for name in schema.names() if name not in earlier]

    def graph(self, bundle: Bundle, name: str) -> SignedGraph:
        graph = Graph(bundle.path(name))
        signature = self.details.signatures.get(name) or Signature.of(graph, self.schema, is_format_1=True)
        return SignedGraph(graph, signature, self.schema)

    def pairs(self, bundle: Bundle) -> Pairs | None:
        return Pairs.load(self.schema, bundle.path) if "pairs" in self.details.parts else None

    def position_effects(self, bundle: Bundle) -> dict[int, float]:
        if bundle.manifest.format > 1:
            return self.details.position_effects
        # Format 1 kept the effects in its checkpoint, without their average, so all slots count alike.
        with safe_open(bundle.path(CHECKPOINT), "numpy") as checkpoint:
            biases = checkpoint.get_tensor("position_bias")[1:]
        seen = np.flatnonzero(biases)
        average = np.log(np.exp(biases[seen]).mean()) if len(seen) else 0
        return dict(zip(seen.tolist(), (biases[seen] - average).tolist(), strict=True))

    def ad_priors(self, bundle: Bundle) -> AdPriors:
        starts = self.details.unknown_rows
        unknown = starts[self.schema.data.ad_id]
        if bundle.manifest.format > 1:
            return AdPriors(self.details.new_ad_strength, np.load(bundle.path(AD_CLICKS)), unknown)
        # Format 1 kept only each ad's impressions, so they count at the model's base rate.
        with safe_open(bundle.path(CHECKPOINT), "numpy") as checkpoint:
            end = min((row for row in starts.values() if row > unknown), default=None)
            impressions = checkpoint.get_tensor("layout/counts")[unknown:end]
            rate = sigmoid(checkpoint.get_tensor("bias"))
        return AdPriors(self.details.new_ad_strength, rate * impressions, unknown)

    @property
    def trained_until(self) -> float:
        """The model has not trained on any impression after this time."""
        return min(self.details.training.until or 0.0, self.created)

    def vocabularies(
        self, bundle: Bundle, only: str | None = None, pause: Callable[[], None] = lambda: None
    ) -> dict[str, Vocabulary]:
        found = {
            name: Vocabulary(unknown, *self.schema.token_rules(name))
            for name, unknown in self.details.unknown_rows.items()
            if only in (None, name) and name in self.schema.inputs
        }
        read_vocabularies(bundle.path(VOCABULARIES), found, pause)
        return found


def model_cards(workspace: Workspace, ids: list[str] | None = None, kind: Kind = "model") -> list[ModelCard]:
    """Newest first. A card that this version cannot read is left out, and loading its bundle says why."""
    cards = []
    for listing in workspace.bundles.listings(kind, ids):
        try:
            cards.append(ModelCard.of(listing))
        except (ValueError, msgspec.ValidationError):
            continue
    return cards


def model_card(workspace: Workspace, model_id: str | None = None) -> ModelCard:
    """The named model, or else the live one."""
    if not (chosen := model_id or workspace.deployments.current().live):
        raise Conflict(f"no model is live in {workspace.folder} yet; run `sightrank train` first")
    if not (cards := model_cards(workspace, [chosen])):
        raise NotFound(f"there is no model {chosen!r} that this version reads; see `sightrank models list`")
    return cards[0]
