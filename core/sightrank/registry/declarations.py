"""The feature names that a workspace's models declare. Callers may send any of them."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from sightrank.errors import Invalid
from sightrank.features.schema import FeatureSpec
from sightrank.features.types import SIDES, Side
from sightrank.registry.model_card import ModelCard

_OTHER_COLUMN = FeatureSpec(side="ad", type="category")


class Declarations:
    def __init__(
        self, cards: Sequence[ModelCard], live: str | None, retired: Sequence[ModelCard] = ()
    ) -> None:
        """Where models disagree on a type, the live one decides, and then the newest.

        A name that only `retired` models have is accepted, but is not among `features`.
        """
        ordered = sorted(cards, key=lambda card: (card.id == live, card.created))
        self.sides: dict[Side, dict[str, FeatureSpec]] = {side: {} for side in SIDES}
        self.features = {name: feature for card in ordered for name, feature in card.schema.features.items()}
        for card in (*retired, *ordered):
            for name, feature in card.schema.features.items():
                self.sides[feature.side][name] = feature
        self._ad_columns = {
            column: _OTHER_COLUMN
            for card in (*retired, *ordered)
            for column in card.details.ad_columns
            if column not in (card.schema.data.ad_id, card.schema.data.image)
        }

    def check_names(self, side: Side, features: Mapping[str, Any], where: str = "features") -> None:
        known = self._known(side)
        if features.keys() <= known.keys():
            return
        name = next(name for name in features if name not in known)
        if other := next((other for other, names in self.sides.items() if name in names), None):
            hint = f"it belongs to the {other} side"
        else:
            close = get_close_matches(name[:100], known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {sorted(known)[:30]}"
        raise Invalid(f"no model has the {side} feature {name[:100]!r}; {hint}", f"{where}.{name[:100]}")

    def check(self, side: Side, features: Mapping[str, Any], where: str = "features") -> None:
        """Checks names and values, for features that are about to be stored."""
        self.check_names(side, features, where)
        known = self._known(side)
        for name, value in features.items():
            known[name].kind.check(value, f"{where}.{name}")

    def _known(self, side: Side) -> dict[str, FeatureSpec]:
        """Ads may also have columns that no model reads, such as the description."""
        return self._ad_columns | self.sides["ad"] if side == "ad" else self.sides[side]

    @property
    def histories(self) -> dict[str, int]:
        """The `max_length` of each `ads` feature that a click extends."""
        features = self.sides["request"].items()
        return {
            name: f.max_length
            for name, f in features
            if f.type == "ads" and f.add_clicks and name in self.features
        }
