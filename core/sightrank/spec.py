"""The spec: a TOML file that says what the data is and what to train on it."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from sightrank.errors import Invalid
from sightrank.features.schema import DataSchema, Schema, Section

ModelKind = Literal["lr", "deep", "wide_deep", "wide_deep_usm", "two_tower", "factorized"]


class DataSpec(DataSchema):
    log: Annotated[str, Field(min_length=1)]
    split: Literal["time", "random"] | None = None

    @model_validator(mode="after")
    def _time_split_needs_time(self) -> Self:
        if self.split == "time" and self.time is None:
            raise ValueError('split = "time" needs data.time')
        return self


class ModelSpec(Section):
    kind: ModelKind = "factorized"
    embedding_dim: PositiveInt | None = None
    hidden: Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    head: Literal["product", "additive"] = "product"
    usm_fields: list[str] | None = None
    usm_rank: Annotated[int, Field(ge=2, le=4)] = 3
    visual: bool = True
    visual_tables: Literal["projected", "free"] = "projected"
    visual_vector: bool = True
    sentence_model: str | None = None


class TrainSpec(Section):
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    forget_after_days: PositiveFloat = 60


class CodebookSpec(Section):
    image_model: str = "microsoft/resnet-50"
    text_model: str = "intfloat/e5-small-v2"
    text_pooling: Literal["mean", "cls"] = "mean"
    width: PositiveInt = 128
    segments: PositiveInt = 4
    codewords: Annotated[int, Field(ge=2)] | None = None
    coarse: bool = True
    coarse_codewords: Annotated[int, Field(ge=2)] | None = None
    quantization: Literal["soft", "kmeans", "none"] = "soft"
    fine_tune: bool = False
    epochs: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="after")
    def _segments_divide_width(self) -> Self:
        if self.width % self.segments:
            raise ValueError(f"width ({self.width}) must be a multiple of segments ({self.segments})")
        return self


class Spec(Schema):
    data: DataSpec
    model: ModelSpec = ModelSpec()
    train: TrainSpec = TrainSpec()
    codebook: CodebookSpec = CodebookSpec()


def load_spec(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Reads a spec, applies `KEY=VALUE` overrides, and resolves its paths against its folder."""
    try:
        tree = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Invalid(f"{path} is not a readable TOML file: {error}") from None
    for override in overrides:
        _override(tree, override)
    return parse_spec(tree, path.absolute().parent, str(path))


def parse_spec(tree: Mapping[str, Any], folder: Path, name: str) -> Spec:
    """Checks a spec's sections, and resolves its paths against the folder. Errors begin with `name`."""
    try:
        spec = Spec.model_validate(tree)
    except ValidationError as error:
        faults = "; ".join(_describe(fault["loc"], fault["type"], fault["msg"]) for fault in error.errors())
        raise Invalid(f"{name}: {faults}") from None
    return _resolved(spec, folder)


def _describe(location: tuple[int | str, ...], kind: str, message: str) -> str:
    message = "unknown key" if kind == "extra_forbidden" else message.removeprefix("Value error, ")
    return f"{'.'.join(map(str, location))}: {message}" if location else message


def _override(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *sections, name = key.strip().split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise Invalid(f"--set {override}: {section} is a value, not a section")
    if not equals:
        raise Invalid(f"--set {override}: expected KEY=VALUE, such as train.seed=1")
    try:
        tree[name] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tree[name] = text  # a bare word, as shells leave it


def _resolved(spec: Spec, folder: Path) -> Spec:
    tree = spec.model_dump(exclude_unset=True)
    for key in ("log", "ads"):
        if tree["data"].get(key):
            tree["data"][key] = str(folder / tree["data"][key])
    for section, key in (
        ("codebook", "image_model"),
        ("codebook", "text_model"),
        ("model", "sentence_model"),
    ):
        if (name := getattr(getattr(spec, section), key)) and (folder / name).is_dir():
            tree.setdefault(section, {})[key] = str((folder / name).resolve())
    return Spec.model_validate(tree)
