"""Saves a learner in its bundle, and loads it for a warm start."""

from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from sightrank.errors import Conflict
from sightrank.registry.model_card import CHECKPOINT, ModelCard
from sightrank.spec import Spec
from sightrank.storage.workspace import Workspace
from sightrank_training.ctr.calibration import Calibration
from sightrank_training.ctr.click_history import ClickHistory
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.ctr.learner import Learner, read_codebook
from sightrank_training.ctr.lookalikes import Lookalikes
from sightrank_training.ctr.models.base import Part
from sightrank_training.ctr.models.kinds import build_model
from sightrank_training.tensors import tensors

_FORMAT_1_NAMES = {
    "fields.numbers.": "fields.embedders.numbers.encodings.",
    "fields.sentences.": "fields.embedders.sentences.pcas.",
    "fields.lengths.": "fields.embedders.histories.lengths.",
    "fields.history_gain": "fields.embedders.histories.gain",
    "fields.visual.principal.": "fields.picture.pca.",
    "fields.visual.": "fields.picture.",
}


def stored_spec(card: ModelCard) -> Spec:
    try:
        return Spec.model_validate(card.details.spec)
    except ValueError:
        raise Conflict(f"{card.id} was trained by a newer Sightrank; upgrade this one") from None


def save_learner(learner: Learner, folder: Path) -> None:
    layout = tensors({"layout/counts": learner.layout.counts, "layout/last_seen": learner.layout.last_seen})
    saved = learner.state_dict() | layout | {"layout/crossed": learner.ad_statistics.crossed}
    saved |= {f"adam/{name}": tensor for name, tensor in learner.optimizer_state.items()}
    saved |= tensors({"clicks/history": np.array(learner.click_history)})
    if learner.lookalikes:
        saved |= {f"lookalikes/{name}": tensor for name, tensor in learner.lookalikes._asdict().items()}
    (folder / CHECKPOINT).parent.mkdir(exist_ok=True)
    save_file({name: tensor.cpu().contiguous() for name, tensor in saved.items()}, folder / CHECKPOINT)


def load_learner(workspace: Workspace, card: ModelCard) -> Learner:
    bundle, spec = workspace.bundles.open(card.id), stored_spec(card)
    saved = load_file(bundle.path(CHECKPOINT))
    if bundle.manifest.format == 1:
        if not spec.names(type="ads"):
            del saved["model.fields.history_gain"]
        if (usm := saved.get("model.usm.weight")) is not None:  # its channels all had one gain
            saved["model.usm.gain"] = torch.full((len(usm), 1, 1), len(usm) ** -0.5)
        for old, new in _FORMAT_1_NAMES.items():
            saved = {name.replace(old, new): tensor for name, tensor in saved.items()}
    counts, last_seen = saved["layout/counts"].numpy(), saved["layout/last_seen"].numpy()
    model = build_model(
        spec,
        card.encoders,
        read_codebook(workspace, card.encoders),
        cast(tuple[Part, ...], card.details.parts),
    )
    learner = Learner(spec, card.encoders, model, Layout(card.vocabularies(bundle), counts, last_seen))
    learner.load_state_dict({name: tensor for name, tensor in saved.items() if "/" not in name})
    learner.ad_statistics.crossed = saved["layout/crossed"]
    learner.optimizer_state = {n.removeprefix("adam/"): t for n, t in saved.items() if n.startswith("adam/")}
    learner.pairs = card.pairs(bundle)
    if "lookalikes/vectors" in saved:
        learner.lookalikes = Lookalikes(*(saved[f"lookalikes/{name}"] for name in Lookalikes._fields))
    learner.calibration = Calibration(**card.details.calibration)
    if bundle.manifest.format > 1:
        learner.click_history = ClickHistory(*saved["clicks/history"].numpy())
    elif effects := card.position_effects(bundle):
        position, effect = effects.popitem()
        average = learner.position_bias[position + 1].item() - effect
        learner.calibration = learner.calibration._replace(average_position=average)
    return learner
