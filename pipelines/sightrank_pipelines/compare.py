"""`compare`: trains variants of a spec on one split, and measures each against the first."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, get_args

import numpy as np

from sightrank.errors import Invalid
from sightrank.evaluation import Predictions
from sightrank.features.ads import picture_arrays
from sightrank.spec import CodebookSpec, ModelKind, Spec
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import Encoding
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.training_data import TrainingData, load_training_data
from sightrank_training.ctr.data.late_clicks import without_late_clicks
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.data.splitting import split
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.ctr.trainer import Trainer
from sightrank_training.report.intervals import Row, paired_rows


class Variant(NamedTuple):
    """Changes to the spec's sections. `shuffled` gives each picture's encoding to another picture."""

    name: str
    model: dict[str, Any]
    codebook: dict[str, Any] = {}  # noqa: RUF012
    shuffled: bool = False


_WITHOUT = Variant("without visual IDs", {"visual": False})
_WITH = Variant("with visual IDs", {"visual": True})
# The IDs are ablated without the vector, which would otherwise hide any change to them.
_IDS = {"visual": True, "visual_vector": False}
_KINDS = dict.fromkeys(("wide_deep", *get_args(ModelKind)))  # the first is the baseline

STUDIES = {
    "visual": [_WITHOUT, _WITH, Variant("with shuffled visual IDs", {"visual": True}, shuffled=True)],
    "kinds": [Variant(kind, {"kind": kind}) for kind in _KINDS],
    "ablations": [
        _WITHOUT,
        Variant("IDs and vector", {"visual": True, "visual_vector": True}),
        Variant("IDs only", _IDS),
        Variant("free tables", _IDS | {"visual_tables": "free"}),
        Variant("no coarse level", _IDS, {"coarse": False}),
        Variant("two-stage k-means", _IDS, {"quantization": "kmeans"}),
        Variant("no quantization", _IDS, {"quantization": "none"}),
        *(Variant(f"K = {count}", _IDS, {"segments": count}) for count in (1, 2)),
        *(Variant(f"N = {count}", _IDS, {"codewords": count}) for count in (8, 256)),
    ],
}


def compare(workspace: Workspace, spec: Spec, study: str, repeats: int = 1) -> list[Row]:
    """Each repeat has the next seed, and so holds out other ads. Their validation rows are pooled."""
    variants, runs = STUDIES[study], []
    for seed in range(spec.train.seed, spec.train.seed + repeats):
        with load_training_data(workspace, _changed(spec, train={"seed": seed})) as data:
            runs.append(list(_validations(data, variants)))
    pooled = map(Predictions.joined, zip(*runs, strict=True))
    return paired_rows(dict(zip((variant.name for variant in variants), pooled, strict=True)))


def _changed(spec: Spec, **sections: dict[str, Any]) -> Spec:
    changed = {name: getattr(spec, name).model_copy(update=keys) for name, keys in sections.items()}
    return spec.model_copy(update=changed)


def _validations(data: TrainingData, variants: list[Variant]) -> Iterator[Predictions]:
    base, rows = data.dataset.spec, without_late_clicks(data.rows)
    has_pictures = any(ad.image_sha256 for ad in data.dataset.ads)
    if not has_pictures and _WITHOUT in variants:
        raise Invalid("no ad in the log has a picture; set data.ads and data.image, or pass --study kinds")
    blind = data.trainer(_changed(base, model={"visual": False}))
    encode = cache(partial(_encode_pictures, data, rows))
    for variant in variants:
        spec = _changed(base, model=variant.model, codebook=variant.codebook)
        trainer = replace(blind, spec=spec)
        if spec.model.visual and has_pictures:
            trainer = with_pictures(trainer, data.dataset.ads, *encode(spec.codebook), variant.shuffled)
        yield trainer.trial(rows, variant.name).validation


def _encode_pictures(
    data: TrainingData, rows: Selection, spec: CodebookSpec
) -> tuple[CodebookWeights, dict[str, Encoding]]:
    """Trains a codebook without the held-out ads, and then encodes them as if they were uploaded."""
    # Imported late: transformers takes seconds to load, and most logs do not need it.
    from sightrank_pipelines.codebook import described_pictures, try_codebook

    ads, (training, validation, _) = data.dataset.ads, split(rows, hold_out_ads=True)

    def shown(rows: Selection) -> set[str | None]:
        return {ads[place].image_sha256 for place in np.flatnonzero(rows.summary.impressions).tolist()}

    held_out = shown(validation) - shown(training)
    described = described_pictures(data.dataset.spec, data.all_ads())
    pictures = {sha256: text for sha256, text in described.items() if sha256 not in held_out}
    return try_codebook(data.workspace, spec, pictures, described_pictures(data.dataset.spec, ads))


def with_pictures(
    trainer: Trainer, ads: list[Ad], codebook: CodebookWeights, encodings: dict[str, Encoding], shuffled: bool
) -> Trainer:
    if shuffled:
        others = random.Random(trainer.spec.train.seed).sample(list(encodings.values()), len(encodings))
        encodings = dict(zip(encodings, others, strict=True))
    pictures = picture_arrays(ads, encodings, len(codebook.codewords), codebook.width)
    return replace(trainer, codebook=codebook, ads=trainer.ads | pictures)
