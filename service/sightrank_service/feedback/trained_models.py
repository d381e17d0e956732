"""What a joiner needs to know of a model: which ads it has learnt, and what a position is worth."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from sightrank.arrays import Array
from sightrank.features.ads import trained_row
from sightrank.features.vocabulary import Vocabulary
from sightrank.registry.model_card import model_cards
from sightrank.registry.positions import PositionEffects
from sightrank.storage.ads import Ad
from sightrank.storage.bundles import DamagedBundle
from sightrank.storage.workspace import Workspace

_KEPT_MODELS = 6


@dataclass(frozen=True)
class TrainedModel:
    """By default it knows nothing, as for a model that has been pruned."""

    until: float = 0.0
    ids: Vocabulary = field(default_factory=lambda: Vocabulary(0, is_list=False))
    positions: PositionEffects = field(default_factory=lambda: PositionEffects({}))

    def row_of(self, ad_id: str, picture: str | None) -> int:
        """The creative's embedding row, or 0 if it is new to the model."""
        return trained_row(Ad(ad_id, image_sha256=picture), self.ids)


class TrainedModels:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.get = lru_cache(_KEPT_MODELS)(self._read)

    def _read(self, model_id: str) -> TrainedModel:
        try:
            for card in model_cards(self._workspace, [model_id]):
                column, bundle = card.schema.data.ad_id, self._workspace.bundles.open(model_id)
                ids, effects = card.vocabularies(bundle, column)[column], card.position_effects(bundle)
                return TrainedModel(card.trained_until, ids, PositionEffects(effects))
        except DamagedBundle:
            pass  # the scorers report it, and joining must go on
        return TrainedModel()

    def at_positions(self, models: list[str], pctr: Array, positions: Array) -> Array:
        """Moves each pCTR to its position, by the effects of the model that gave it."""
        moved = pctr.copy()
        for model in (distinct := set(models)):
            its = slice(None) if len(distinct) == 1 else np.array(models) == model
            moved[its] = self.get(model).positions.moved(pctr[its], positions[its])
        return moved
