"""A model with everything that training keeps for it: its table, vocabularies and optimiser."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sightrank.arrays import Array
from sightrank.features.ads import EncoderVersions
from sightrank.features.pairs import Pairs
from sightrank.registry.positions import PositionEffects
from sightrank.spec import Spec
from sightrank.storage.workspace import Workspace
from sightrank_training.ctr.ad_statistics import AdStatistics
from sightrank_training.ctr.calibration import Calibration
from sightrank_training.ctr.click_history import ClickHistory
from sightrank_training.ctr.data.dataset import POSITIONS
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.ctr.lookalikes import Lookalikes
from sightrank_training.ctr.models.base import CtrModel
from sightrank_training.ctr.models.feature_axes import rearranged_state, unchanged_parameters
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.ctr.posterior import Posterior


def read_codebook(workspace: Workspace, encoders: EncoderVersions) -> CodebookWeights | None:
    if encoders.codebook is None:
        return None
    bundle = workspace.bundles.open(encoders.codebook)
    stored = load_file(bundle.path("codewords.safetensors")) if encoders.visual_ids else {}
    codewords = [stored[f"codewords.{position}"] for position in range(encoders.visual_ids)]
    return CodebookWeights(encoders.picture_width, codewords, bool(codewords) and bundle.details["coarse"])


class Learner(nn.Module):
    def __init__(self, spec: Spec, encoders: EncoderVersions, model: CtrModel, layout: Layout) -> None:
        super().__init__()
        self.spec, self.encoders, self.layout = spec, encoders, layout
        self.model = model
        self.posterior = Posterior(spec, model.fields.blocks, layout, model.fields.width)
        self.posterior.pull *= model.recipe.prior
        self.pairs: Pairs | None = None
        self.lookalikes: Lookalikes | None = None
        self.bias = nn.Parameter(torch.zeros(()))
        self.position_bias = nn.Parameter(torch.zeros(POSITIONS))
        """Keeps the position an ad happened to get from being taken for its appeal. An unseen one stays 0."""
        self.calibration = Calibration()
        self.click_history: ClickHistory | None = None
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

    @property
    def is_continued(self) -> bool:
        """Whether an earlier model is its prior."""
        return self.posterior.prior is not None

    def effects_by_position(self) -> Array:
        """What each of a block's `position` values adds to a logit. An unseen one takes the nearest seen."""
        bias, average = self.position_bias.detach().double().cpu().numpy(), self.calibration.average_position
        logged = PositionEffects(self.position_effects()).at(np.arange(POSITIONS - 1)) + average
        return np.append(bias[0] or average, logged)

    def position_effects(self) -> dict[int, float]:
        """What each seen position adds to the average slot's logit."""
        effects = (self.position_bias[1:] - self.calibration.average_position).tolist()
        return {
            position: effects[position] for position in self.position_bias[1:].nonzero().flatten().tolist()
        }

    def resume(self, earlier: "Learner") -> None:
        """Starts from an earlier fit's weights. It saw some of the same rows, so it cannot be the prior."""
        device = self.device
        self.cpu().inherit(earlier, 0)
        self.posterior.prior = None
        self.to(device)

    def inherit(self, parent: "Learner", drift: float) -> None:
        """Takes over what the parent learnt, except of dropped features and replaced encoders."""
        stale = ["posterior."]
        if parent.encoders.codebook != self.encoders.codebook:
            stale += ["picture", "model.fields.picture."]
        if parent.encoders.text_encoder != self.encoders.text_encoder:
            stale += ["sentence ", "model.fields.embedders.sentences."]

        def is_kept(name: str) -> bool:
            return not name.startswith(tuple(stale))

        state, unchanged = rearranged_state(parent, self), unchanged_parameters(parent, self)
        self.load_state_dict({name: tensor for name, tensor in state.items() if is_kept(name)}, strict=False)
        self.calibration = parent.calibration
        self.optimizer_state = {
            key: value.clone()
            for key, value in parent.optimizer_state.items()
            if key.partition("/")[2] in unchanged
        }
        moved = self.layout.translation(parent.layout.vocabularies, len(parent.layout))
        for name, vocabulary in self.layout.vocabularies.items():
            moved[moved == vocabulary.unknown] = 0
            if name in parent.layout.vocabularies:
                moved[parent.layout.vocabularies[name].unknown] = vocabulary.unknown
        their_scales = dict(zip(parent.posterior.spans, parent.posterior.log_scale, strict=True))
        for index, (name, span) in enumerate(self.posterior.spans.items()):
            if is_kept(name) and name in their_scales:
                self.posterior.log_scale.data[index] = their_scales[name]
                if name in self.model.fields.blocks:
                    moved[parent.posterior.spans[name]] = np.arange(span.start, span.stop)
        theirs = np.flatnonzero(moved)
        ours = torch.from_numpy(moved[theirs]).long()
        self.posterior.inherit(parent.posterior, ours, torch.from_numpy(theirs), drift)
        crossed = moved[parent.ad_statistics.crossed.clamp(min=0).numpy()]
        self.ad_statistics.crossed = torch.from_numpy(np.where(crossed > 0, crossed, -1)).long()
