"""The embedding table, trained by variational Bayes.

Each weight is `scale[field, column] × z`. The prior on z is N(0, 1), and training fits a mean and a
spread for it by sampling. The scales are learnt, so a field that carries no signal shrinks to nothing,
and a rare token stays near zero, with no penalty to tune. Serving uses the means.

A step touches only its batch's rows, so its cost does not grow with the vocabulary.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sightrank.spec import Spec
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.ctr.models.blocks import PRIOR_SCALE, Blocks
from sightrank_training.ctr.models.feature_axes import FeatureAxis

ID_BIAS_SCALE = 0.5
# A mean-field posterior prunes too much, so well-observed IDs and request categories get these shares of
# the prior's pull.
_BEHAVIOURAL_PRIOR, _CONTEXT_PRIOR = 0.25, 0.1
_SQUARES_DECAY = 0.99


class Sample(NamedTuple):
    rows: Tensor
    state: Tensor
    z: Tensor
    noise: Tensor


class Posterior(nn.Module):
    state: Tensor
    """[V, 2W]: the means, then the logs of the spreads."""
    squares: Tensor
    updates: Tensor
    group: Tensor
    pull: Tensor
    capped: Tensor
    last_step: Tensor
    prior: Tensor | None
    """[V, 2W] means and precisions, where an earlier model has moved them from 0 and 1."""

    def __init__(self, spec: Spec, blocks: Blocks, layout: Layout, width: int) -> None:
        super().__init__()
        self.spans = {name: slice(b.start, b.start + b.size) for name, b in blocks.items()}
        self.spans |= {f"tokens {name}": layout.span(name) for name in layout.vocabularies}
        counts, size = torch.from_numpy(layout.counts), len(layout)
        mean = torch.randn(size, width) * 0.1
        log_spread = -0.5 * (0.02 * counts).log1p()[:, None].repeat(1, width)
        mean[:, 0], log_spread[: blocks.end] = 0, -2
        group, pull = torch.zeros(size, dtype=torch.long), torch.ones(size, 1)
        scales = torch.full((len(self.spans), width), math.log(PRIOR_SCALE))
        for index, (name, span) in enumerate(self.spans.items()):
            group[span] = index
            if block := blocks.get(name):
                pull[span] = _BEHAVIOURAL_PRIOR if block.behavioural else 1
                scales[index] = math.log(block.scale)
            if name in (f"tokens {spec.data.ad_id}", f"tokens {spec.data.user_id}"):
                pull[span, 0] = _BEHAVIOURAL_PRIOR + (1 - _BEHAVIOURAL_PRIOR) / counts[span].clamp(min=1)
                scales[index, 0] = math.log(ID_BIAS_SCALE)
            elif name.removeprefix("tokens ") in spec.names("request", "category") and not block:
                pull[span, 0] = _CONTEXT_PRIOR + (1 - _CONTEXT_PRIOR) / counts[span].clamp(min=1)
        unknown = [vocabulary.unknown for vocabulary in layout.vocabularies.values()]
        mean[unknown], log_spread[unknown] = 0, -2
        self.log_scale = nn.Parameter(scales)
        self.feature_axes = {"log_scale": FeatureAxis([*self.spans], dimension=0)}
        self.register_buffer("state", torch.cat([mean, log_spread], 1))
        self.register_buffer("squares", torch.zeros_like(self.state))
        self.register_buffer("updates", torch.zeros(size, 1))
        for name, tensor in (
            ("group", group),
            ("pull", pull),
            ("capped", torch.tensor([[name in blocks and blocks[name].capped] for name in self.spans])),
            ("last_step", torch.zeros(size, 1)),
            ("prior", None),
        ):
            self.register_buffer(name, tensor, persistent=False)

    def inherit(self, parent: "Posterior", ours: Tensor, theirs: Tensor, drift: float) -> None:
        """Makes the parent's posterior for `theirs` the prior for `ours`, with `drift` more variance."""
        for name in ("state", "squares", "updates"):
            self.get_buffer(name)[ours] = parent.get_buffer(name)[theirs]
        mean, log_spread = self.state[ours].chunk(2, 1)
        self.prior = torch.ones_like(self.state)
        self.prior[:, : mean.shape[1]] = 0
        self.prior[ours] = torch.cat([mean, 1 / ((2 * log_spread).exp() + drift).clamp(max=1)], 1)

    def _scaled(self, z: Tensor, rows: Tensor) -> Tensor:
        """The weights for these rows. The first is always row 0, the padding, and stays zero."""
        scales = torch.where(self.capped, self.log_scale.detach(), self.log_scale).exp()
        weights = z * scales.index_select(0, self.group[rows])
        return nn.functional.pad(weights[1:], (0, 0, 1, 0))

    @torch.no_grad()
    def means(self, rows: Tensor | None = None) -> Tensor:
        rows = torch.arange(len(self.state), device=self.state.device) if rows is None else rows
        return self._scaled(self.state[rows, : self.log_scale.shape[1]], rows)

    def sample(self, rows: Tensor) -> tuple[Tensor, Sample]:
        state = self.state.index_select(0, rows)
        mean, log_spread = state.chunk(2, 1)
        noise = torch.randn(mean.shape, device=mean.device).mul_(log_spread.exp())
        z = (mean + noise).requires_grad_()
        return self._scaled(z, rows), Sample(rows, state, z, noise)

    @torch.no_grad()
    def update(self, sample: Sample, step: int, rate: float) -> None:
        """RMSprop on the sampled rows. The prior pulls once for each step since a row was last sampled."""
        rows, gradient = sample.rows, sample.z.grad
        assert gradient is not None
        mean, log_spread = sample.state.chunk(2, 1)
        pull = self.pull[rows] * (step - self.last_step[rows])
        variance = (2 * log_spread).exp_()
        if self.prior is not None:
            centre, precision = self.prior[rows].chunk(2, 1)
            mean, variance = (mean - centre) * precision, variance * precision
        gradient = torch.cat(
            [gradient.addcmul(pull, mean), (gradient * sample.noise).addcmul_(pull, variance.sub_(1))], 1
        )
        updates = self.updates[rows] + 1
        squares = self.squares.index_select(0, rows).lerp_(gradient.square(), 1 - _SQUARES_DECAY)
        self.squares.index_copy_(0, rows, squares)
        size = squares.div_(1 - _SQUARES_DECAY**updates).sqrt_().add_(1e-8)
        self.state.index_copy_(0, rows, sample.state.addcdiv_(gradient, size, value=-rate))
        self.updates[rows], self.last_step[rows] = updates, step
