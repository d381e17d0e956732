"""A model with everything that training keeps for it: its table, vocabularies and optimiser."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sightrank.features.ads import EncoderVersions
from sightrank.registry.model_card import ModelCard
from sightrank.spec import Spec
from sightrank.storage.workspace import Workspace
from sightrank_training.ctr.ad_statistics import AdStatistics
from sightrank_training.ctr.calibration import Calibration
from sightrank_training.ctr.data.dataset import POSITIONS
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.ctr.models.base import CtrModel
from sightrank_training.ctr.models.kinds import build_model
from sightrank_training.ctr.models.visual import Codebook
from sightrank_training.ctr.posterior import Posterior

CHECKPOINT = "training/checkpoint.safetensors"


def read_codebook(workspace: Workspace, encoders: EncoderVersions) -> Codebook | None:
    if encoders.codebook is None:
        return None
    bundle = workspace.bundles.open(encoders.codebook)
    stored = load_file(bundle.path("codewords.safetensors")) if encoders.visual_ids else {}
    codewords = [stored[f"codewords.{position}"] for position in range(encoders.visual_ids)]
    return Codebook(encoders.picture_width, codewords, bool(codewords) and bundle.details["coarse"])


class Learner(nn.Module):
    def __init__(self, spec: Spec, encoders: EncoderVersions, model: CtrModel, layout: Layout) -> None:
        super().__init__()
        self.spec, self.encoders, self.layout = spec, encoders, layout
        self.model = model
        self.posterior = Posterior(spec, model.fields.blocks, layout, model.fields.width)
        self.bias = nn.Parameter(torch.zeros(()))
        self.position_bias = nn.Parameter(torch.zeros(POSITIONS))
        """A training-only input, so that the slot an ad happened to get is not taken for its appeal."""
        self.calibration = Calibration()
        self.optimizer_state: dict[str, Tensor] = {}
        """Adam's, as `moment/parameter`."""
        # In a tuple it is no submodule, and so stays on the CPU, where batches are made.
        self._ad_statistics = (AdStatistics(spec, layout, model.crosses),)

    @property
    def ad_statistics(self) -> AdStatistics:
        return self._ad_statistics[0]

    @property
    def device(self) -> torch.device:
        return self.bias.device

    def inherit(self, parent: "Learner", drift: float) -> None:
        """Takes over all that the parent learnt, but for what it knew of another codebook or text encoder."""
        stale = (
            ("picture", "model.fields.visual.") if parent.encoders.codebook != self.encoders.codebook else ()
        )
        stale_text = (
            ("sentence ", "model.fields.sentences.")
            if parent.encoders.text_encoder != self.encoders.text_encoder
            else ()
        )

        def is_kept(name: str) -> bool:
            return not name.startswith(("posterior.", *stale, *stale_text))

        self.load_state_dict(
            {name: value for name, value in parent.state_dict().items() if is_kept(name)}, strict=False
        )
        self.optimizer_state = {name: value.clone() for name, value in parent.optimizer_state.items()}
        moved = self.layout.translation(parent.layout.vocabularies, len(parent.layout))
        for name, vocabulary in self.layout.vocabularies.items():
            moved[moved == vocabulary.unknown] = 0
            moved[parent.layout.vocabularies[name].unknown] = vocabulary.unknown
        for index, (name, span) in enumerate(self.posterior.spans.items()):
            if is_kept(name):
                self.posterior.log_scale.data[index] = parent.posterior.log_scale[
                    list(parent.posterior.spans).index(name)
                ]
                if name in self.model.fields.blocks:
                    moved[parent.posterior.spans[name]] = np.arange(span.start, span.stop)
        theirs = np.flatnonzero(moved)
        self.posterior.inherit(
            parent.posterior, torch.from_numpy(moved[theirs]).long(), torch.from_numpy(theirs), drift
        )
        crossed = moved[parent.ad_statistics.crossed.clamp(min=0).numpy()]
        self.ad_statistics.crossed = torch.from_numpy(np.where(crossed > 0, crossed, -1)).long()

    def save(self, folder: Path) -> None:
        layout = {"counts": self.layout.counts, "last_seen": self.layout.last_seen}
        saved = self.state_dict() | {
            f"layout/{name}": torch.from_numpy(array) for name, array in layout.items()
        }
        saved |= {"layout/crossed": self.ad_statistics.crossed} | {
            f"adam/{n}": t for n, t in self.optimizer_state.items()
        }
        (folder / CHECKPOINT).parent.mkdir(exist_ok=True)
        save_file({name: tensor.cpu().contiguous() for name, tensor in saved.items()}, folder / CHECKPOINT)

    @classmethod
    def load(cls, workspace: Workspace, card: ModelCard) -> "Learner":
        bundle = workspace.bundles.open(card.id)
        saved = load_file(bundle.path(CHECKPOINT))
        vocabularies = card.feature_map(bundle).vocabularies
        layout = Layout(vocabularies, saved["layout/counts"].numpy(), saved["layout/last_seen"].numpy())
        learner = cls(
            card.spec,
            card.encoders,
            build_model(card.spec, card.encoders, read_codebook(workspace, card.encoders)),
            layout,
        )
        learner.load_state_dict({name: tensor for name, tensor in saved.items() if "/" not in name})
        learner.ad_statistics.crossed = saved["layout/crossed"]
        learner.optimizer_state = {
            n.removeprefix("adam/"): t for n, t in saved.items() if n.startswith("adam/")
        }
        learner.calibration = Calibration(**card.details.calibration)
        return learner
