"""The part of a spec that serving needs too: the roles of the columns, and the features' declarations."""

import builtins
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sightrank.features.types import TYPES, Feature, Side
from sightrank.limits import MAX_LIST_LENGTH


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class DataSchema(Section):
    label: str
    ad_id: str
    user_id: str | None = None
    time: str | None = None
    position: str | None = None
    impressions: str | None = None
    weight: str | None = None
    ads: str | None = None
    image: str | None = None
    description: str | None = None
    negative_sampling_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    skip_bad_rows: bool = False


class FeatureSpec(Section):
    side: Side
    type: str
    max_length: Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)] = 50
    # These are stored only when false, since a scorer that predates a key cannot read a card that has it.
    use: Annotated[bool, Field(exclude_if=bool)] = True
    add_clicks: Annotated[bool, Field(exclude_if=bool)] = True

    @property
    def kind(self) -> builtins.type[Feature]:
        return TYPES[self.type]

    @model_validator(mode="after")
    def _type_suits_side(self) -> Self:
        if self.type not in TYPES:
            raise ValueError(f"type should be one of {', '.join(TYPES)}")
        if self.side not in self.kind.sides:
            raise ValueError(f'type "{self.type}" needs side = "{self.kind.sides[0]}"')
        if not self.add_clicks and self.type != "ads":
            raise ValueError('add_clicks needs type = "ads"')
        return self


class Schema(Section):
    data: DataSchema
    features: dict[str, FeatureSpec] = {}

    @model_validator(mode="after")
    def _columns_have_one_role(self) -> Self:
        for role in ("label", "ad_id", "user_id", "time", "position", "impressions", "weight", "image"):
            column = getattr(self.data, role)
            if (feature := self.features.get(column)) and (role, feature.side, feature.type) != (
                "time",
                "request",
                "time",
            ):
                raise ValueError(f"features.{column} is already data.{role}; remove it from [features]")
        if self.names("ad", "time") and not self.data.time:
            raise ValueError("an ad's time gives its age, which needs data.time")
        return self

    @property
    def inputs(self) -> dict[str, FeatureSpec]:
        """Everything that a model reads: the ad's ID, the user's, and then the declared features."""
        ids = {self.data.ad_id: FeatureSpec(side="ad", type="category")}
        if self.data.user_id:
            ids[self.data.user_id] = FeatureSpec(side="request", type="category")
        return ids | {name: self.features[name] for name in self.names()}

    def names(self, side: Side | None = None, type: str | None = None) -> list[str]:
        """The features that the model uses, of a side, of a type, or both."""
        return [
            n for n, f in self.features.items() if f.use and side in (None, f.side) and type in (None, f.type)
        ]

    def tensors(self, side: Side | None = None) -> dict[str, list[str]]:
        """The tensors that a new model takes, each with the features that are its columns."""
        tensors: dict[str, list[str]] = {}
        for name, feature in self.inputs.items():
            if side in (None, feature.side):
                tensors.setdefault(f"{feature.side}_{feature.kind.group}", []).append(name)
        return tensors

    def token_tensors(self) -> set[str]:
        """The tensors that hold rows of the embedding table."""
        return {tensor for tensor, names in self.tensors().items() if self.inputs[names[0]].kind.has_tokens}

    def token_rules(self, name: str) -> tuple[bool, bool]:
        """`Vocabulary`'s `is_list` and `is_id` for one input."""
        return not self.inputs[name].kind.is_scalar, name not in self.features
