"""The training loop."""

import math
from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from sightrank.errors import SightrankError
from sightrank.evaluation import Metrics, measure_groups
from sightrank.parallel import prefetch
from sightrank.progress import progress
from sightrank.spec import TrainSpec
from sightrank_training.ctr.batches import Batch, Batcher
from sightrank_training.ctr.calibration import fit_calibration
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.models.base import CtrModel
from sightrank_training.ctr.predicting import score
from sightrank_training.distributed import average_gradients, from_first, rank, world_size

_TABLE_RATE, _SCALAR_RATE, _LAYER_RATE = 0.05, 0.02, 0.003
_MIN_STEPS, _MIN_EPOCHS = 400, 2  # a small log overfits if it gets many more steps
_SMALL_LOG_ROWS = 200_000
_CHECKS = 10
# If two checks are within noise of each other the later one wins, since its learning rate is lower.
_AS_GOOD, _WORSE, _PATIENCE = 1.002, 1.005, 2
_POSITION_PRIOR = 0.5
_DECAY = 2.0


class Plan(NamedTuple):
    batch_size: int
    steps: int

    @classmethod
    def of(cls, spec: TrainSpec, rows: int) -> "Plan":
        """At least a few hundred steps for a small log, and two epochs for a large one."""
        if spec.batch_size:
            size = spec.batch_size
        elif spec.epochs:
            size = max(rows * spec.epochs // _MIN_STEPS, 32)
            size = min(size, _largest_batch(rows))
        else:
            size = min(max(rows // 8, 32), _largest_batch(rows))
        size = min(size, rows)
        steps = spec.epochs * rows // size if spec.epochs else max(_MIN_STEPS, _MIN_EPOCHS * rows // size)
        return cls(size, steps)


def _largest_batch(rows: int) -> int:
    return 2_048 if rows < 500_000 else 4_096


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the device has native bfloat16, which makes matrix products about three times faster."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Check(TypedDict):
    step: int
    epoch: float
    training_loss: float
    validation: dict[str, Metrics]


class TrainingLoop:
    def __init__(self, learner: Learner, batcher: Batcher, rows: Selection, plan: Plan) -> None:
        self._learner = learner
        self._batcher = batcher
        self._rows = rows
        self._plan = plan
        self._random = np.random.default_rng(learner.spec.train.seed)
        self._paired = learner.model.paired and rows.dataset.rows <= _SMALL_LOG_ROWS
        self._mixed_precision = rows.dataset.rows > _SMALL_LOG_ROWS and _has_bfloat16(learner.device)
        self._step = 0

    def pretrain(self, model: CtrModel) -> None:
        for _ in self._steps(model.to(self._learner.device), "Pre-training", max(self._plan.steps // 2, 1)):
            pass
        self._learner.optimizer_state = {}

    def train(self, title: str, validation: Selection | None) -> tuple[list[Check], int]:
        """Trains, and leaves the learner with the best weights. Returns the checks and the best step."""
        learner, steps = self._learner, self._plan.steps
        # Checking may cost about a tenth of what training does.
        check_cost = 4 * max(validation.summary.rows if validation else 0, 1)
        count = max(min(_CHECKS, steps * self._plan.batch_size // check_cost), 1)
        due = {steps * (index + 1) // count for index in range(count)} if validation else set()
        checks: list[Check] = []
        least, best_step, best_state, strikes, losses = math.inf, steps, None, 0, []
        for step, loss in enumerate(self._steps(learner.model, title, steps), start=1):
            losses += [loss] if validation else []
            if not validation or step not in due:
                continue
            metrics, held_out = from_first(lambda: self._measure(validation))
            epoch = step * self._plan.batch_size / self._rows.summary.rows
            training_loss, losses = float(torch.stack(losses).mean()), []
            checks.append(Check(step=step, epoch=epoch, training_loss=training_loss, validation=metrics))
            least = min(least, held_out)
            if held_out <= least * _AS_GOOD:
                best_step, best_state = step, deepcopy(learner.state_dict()) if step < steps else None
            strikes = strikes + 1 if held_out > least * _WORSE else 0
            if strikes == _PATIENCE:
                break
        if best_state:
            learner.load_state_dict(best_state)
        if not all(tensor.sum().isfinite() for tensor in (*learner.parameters(), learner.posterior.state)):
            raise SightrankError("training diverged; nothing was published")
        return checks, best_step

    def _measure(self, validation: Selection) -> tuple[dict[str, Metrics], float]:
        """The metrics, and the log loss after calibration, since a miscalibration is no reason to stop."""
        scored = score(self._learner, self._batcher, validation)
        fitted = fit_calibration(scored.logits, scored.position_effects, scored.rows)
        logits = fitted.apply(scored.logits, scored.rows.is_new)
        calibrated = scored._replace(logits=logits).at_their_positions()
        loss = float(np.average(calibrated.losses, weights=calibrated.weight))
        return measure_groups(scored.at_their_positions()), loss

    def _steps(self, model: CtrModel, title: str, steps: int) -> Iterator[torch.Tensor]:
        """Yields each step's loss. The learning rate is constant for the first half, then falls to zero."""
        learner = self._learner
        optimizer = self._optimizer(model, steps)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rates = [group["lr"] for group in optimizer.param_groups]
        batches = self._batches(steps)
        with progress(title, steps) as advance:
            for step, batch in enumerate(batches):
                self._step += 1
                pace = min(1.0, 2 * (1 - step / steps))
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * pace
                table, sample = learner.posterior.sample(batch.rows)
                loss = self._loss(model.train(), batch, table)
                optimizer.zero_grad()
                penalty = _POSITION_PRIOR * learner.position_bias.square().sum()
                (self._rows.summary.rows * loss + penalty).backward()
                average_gradients([*parameters, sample.z])
                optimizer.step()
                learner.posterior.update(sample, self._step, _TABLE_RATE * pace)
                if step == 0:
                    learner.optimizer_state = self._state_of(optimizer)
                advance(1)
                yield loss.detach()

    def _loss(self, model: CtrModel, batch: Batch, table: torch.Tensor) -> torch.Tensor:
        """Every rank draws the same batch and the same noise, and works on its own share of the rows."""
        learner = self._learner
        inputs = {name: tensor[rank() :: world_size()] for name, tensor in batch.inputs.items()}
        with torch.autocast(learner.device.type, torch.bfloat16, enabled=self._mixed_precision):
            logits = model.score(inputs, model.ad_tables(batch.ads, table), table).float() + learner.bias
        # Sampling the non-clicks raised the odds by 1 / rate; the model itself learns the true ones.
        position_effects = learner.position_bias.index_select(0, inputs["position"].long())
        logits = logits + position_effects - inputs["rate"].log()
        total = binary_cross_entropy_with_logits(logits, inputs["click"].float(), reduction="sum")
        return total * (world_size() / len(batch.inputs["click"]))

    def _batches(self, steps: int) -> Iterator[Batch]:
        """Makes each batch during the step before it, on one thread so that the seed decides the order."""
        shuffled = self._rows.shuffled(self._plan.batch_size, self._random)

        def make(_: int) -> Batch:
            return self._batcher.batch(next(shuffled), self._random, self._paired).to(self._learner.device)

        return prefetch(make, range(steps), depth=1, threads=1)

    def _optimizer(self, model: CtrModel, steps: int) -> torch.optim.AdamW:
        """Dense layers have no prior, so they get weight decay, scaled to the length of the training."""
        learner = self._learner
        own = dict(model.named_parameters())
        layers = [p for name, p in own.items() if name.endswith(("weight", ".bias"))]
        scalars = [p for name, p in own.items() if not name.endswith(("weight", ".bias"))]
        scalars += [learner.bias, learner.position_bias, learner.posterior.log_scale]
        decay = 0 if learner.posterior.prior is not None else _DECAY / (_LAYER_RATE * max(steps, _MIN_STEPS))
        groups = [
            {"params": scalars, "lr": _SCALAR_RATE},
            {"params": layers, "lr": _LAYER_RATE, "weight_decay": decay},
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True)
        names = dict(learner.named_parameters())
        for key, tensor in learner.optimizer_state.items():
            moment, _, name = key.partition("/")
            if learner.optimizer_state[f"exp_avg/{name}"].shape == names[name].shape:
                optimizer.state[names[name]][moment] = tensor.to(learner.device)
        return optimizer

    def _state_of(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        """The optimiser's tensors by name. Adam updates them in place, so they stay current."""
        return {
            f"{moment}/{name}": tensor
            for name, parameter in self._learner.named_parameters()
            for moment, tensor in optimizer.state.get(parameter, {}).items()
        }
