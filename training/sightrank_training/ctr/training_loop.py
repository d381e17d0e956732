"""The training loop."""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from sightrank.clock import DAY
from sightrank.errors import SightrankError
from sightrank.evaluation import Metrics, measure_groups
from sightrank.parallel import prefetch
from sightrank.progress import progress
from sightrank.spec import TrainSpec
from sightrank_training.ctr.batches import Batch, Batcher
from sightrank_training.ctr.calibration import with_slope
from sightrank_training.ctr.choosing import EarlyStopping
from sightrank_training.ctr.data.requests import repeats
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.data.splitting import Split
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.models.base import CtrModel
from sightrank_training.ctr.posterior import ID_BIAS_SCALE
from sightrank_training.ctr.predicting import score
from sightrank_training.distributed import average_gradients, from_first, rank, world_size

_SCALAR_RATE = 0.02
_MIN_STEPS, _MIN_EPOCHS = 400, 2  # a small log overfits if it gets many more steps
_TOWER_EPOCHS, _TOWER_BATCH = 1.5, 2_048
_SMALL_LOG_ROWS = 200_000
_CHECKS = 10
_POSITION_PRIOR, _WEEK_PRIOR = 0.5, 2.0
_SCALE_DRIFT = 0.02
_WEEK, _WEEKS = 7 * DAY, 104


class Plan(NamedTuple):
    batch_size: int
    steps: int
    pace: float = 1.0
    """Scales the learning rates. The table has a prior to hold it, so its rate takes the square root."""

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

    @classmethod
    def for_tower(cls, spec: TrainSpec, rows: int) -> "Plan":
        """The first half of a tower's training. It learns more from a row in smaller batches."""
        size = min(
            spec.batch_size or max(min(int(_TOWER_EPOCHS * rows / _MIN_STEPS), _TOWER_BATCH), 32), rows
        )
        return cls(size, max(int(_TOWER_EPOCHS * rows / size), _MIN_STEPS))


def _largest_batch(rows: int) -> int:
    return 2_048 if rows < 500_000 else 4_096


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the device has native bfloat16, which makes matrix products about three times faster."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _evidence_of_content(learner: Learner, rows: Selection) -> torch.Tensor:
    """For each of `Dataset.ads`, the share of its weight that a row keeps when its ID is hidden.

    Repeats of one ad and request share the ad's own luck, so thousands of them say little more about its
    content than a hundred do. Counted in full, they would make the content's weights memorise the ad.
    """
    if len(learner.model.fields.names["ad"]) == 1:
        return torch.ones(len(rows.dataset.ads))
    rate = rows.summary.clicks / rows.summary.shown
    return torch.from_numpy(1 / (1 + ID_BIAS_SCALE**2 * rate * (1 - rate) * (repeats(rows) - 1))).float()


def _is_layer(name: str) -> bool:
    return name.endswith(("weight", ".bias"))


def _scales(learner: Learner, model: CtrModel) -> list[torch.Tensor]:
    """The few parameters that each scale many of the table's weights."""
    return [learner.posterior.log_scale, *(p for name, p in model.named_parameters() if not _is_layer(name))]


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
        # Like the position, the week is an input of training alone. Otherwise short-lived ads would take
        # a change of the click rate for their own appeal, and new ads would be left at the old level.
        self._week_bias = torch.zeros(_WEEKS, device=learner.device, requires_grad=True)
        self._has_weeks = rows.has_days and rows.summary.last_time - rows.summary.first_time > 2 * _WEEK
        self._evidence = _evidence_of_content(learner, rows).to(learner.device)

    def pretrain(self, model: CtrModel) -> None:
        for _ in self._steps(model.to(self._learner.device), "Pre-training", max(self._plan.steps // 2, 1)):
            pass
        self._learner.optimizer_state = {}

    def train(self, title: str, held: Split | None) -> tuple[list[Check], int]:
        """Trains, and leaves the learner with the best weights. Returns the checks and the best step."""
        learner, steps, validation = self._learner, self._plan.steps, held and held.validation
        # Checking may cost about a tenth of what training does.
        check_cost = 4 * max(validation.summary.rows if validation else 0, 1)
        count = max(min(_CHECKS, steps * self._plan.batch_size // check_cost), 1)
        due = {steps * (index + 1) // count for index in range(count)} if validation else set()
        checks: list[Check] = []
        stopping, best_step, best_state, losses = EarlyStopping(), steps, None, []
        for step, loss in enumerate(self._steps(learner.model, title, steps), start=1):
            losses += [loss] if validation else []
            if not held or step not in due:
                continue
            metrics, keep, stop = from_first(lambda: self._check(held, stopping))
            epoch = step * self._plan.batch_size / self._rows.summary.rows
            training_loss, losses = float(torch.stack(losses).mean()), []
            checks.append(Check(step=step, epoch=epoch, training_loss=training_loss, validation=metrics))
            if keep:
                best_step, best_state = step, deepcopy(learner.state_dict()) if step < steps else None
            if stop:
                break
        if best_state:
            learner.load_state_dict(best_state)
        if not all(tensor.sum().isfinite() for tensor in (*learner.parameters(), learner.posterior.state)):
            raise SightrankError("training diverged; nothing was published")
        return checks, best_step

    def _check(self, held: Split, stopping: EarlyStopping) -> tuple[dict[str, Metrics], bool, bool]:
        """It judges the predictions after calibration, since a miscalibration is no reason to stop."""
        scored = score(self._learner, self._batcher, held.validation)
        fitted = with_slope(self._learner.calibration, scored, held.newest_from)
        return measure_groups(scored.rows), *stopping.judge(scored.level_free(fitted, held.newest_from))

    def _steps(self, model: CtrModel, title: str, steps: int) -> Iterator[torch.Tensor]:
        """Yields each step's loss. The learning rate is constant for the first half, then falls to zero."""
        learner = self._learner
        optimizer = self._optimizer(model, steps)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rates = [group["lr"] for group in optimizer.param_groups]
        batches, table_rate = self._batches(steps), model.recipe.table_rate * self._plan.pace**0.5
        # A continued model's scales stay near their start, or they would undo the table's prior: a day's
        # few new ads could then rescale all that earlier ones had taught.
        anchors = [(p, p.detach().clone()) for p in _scales(learner, model) if learner.is_continued]
        with progress(title, steps) as advance:
            for step, batch in enumerate(batches):
                self._step += 1
                schedule = min(1.0, 2 * (1 - step / steps))
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * schedule * self._plan.pace
                table, sample = learner.posterior.sample(batch.rows)
                loss = self._loss(self._in_training(model), batch, table)
                optimizer.zero_grad()
                penalty = _POSITION_PRIOR * learner.position_bias.square().sum()
                penalty += _WEEK_PRIOR * self._week_bias.square().sum()
                penalty += sum((p - start).square().sum() for p, start in anchors) / (2 * _SCALE_DRIFT**2)
                (self._rows.summary.rows * loss + penalty).backward()
                average_gradients([*parameters, sample.z])
                optimizer.step()
                learner.posterior.update(sample, self._step, table_rate * schedule)
                if step == 0:
                    learner.optimizer_state = self._state_of(optimizer)
                advance(1)
                yield loss.detach()

    def _in_training(self, model: CtrModel) -> CtrModel:
        """A continued model keeps its batch statistics, which a few rows would otherwise replace."""
        if not model.training or self._step == 1:
            for module in model.train().modules():
                if isinstance(module, torch.nn.BatchNorm1d) and self._learner.is_continued:
                    module.eval()
        return model

    def _loss(self, model: CtrModel, batch: Batch, table: torch.Tensor) -> torch.Tensor:
        """Every rank draws the same batch and the same noise, and works on its own share of the rows."""
        learner = self._learner
        inputs = {name: tensor[rank() :: world_size()] for name, tensor in batch.inputs.items()}
        # In bfloat16, a kernel would be compiled and kept for each number of ads.
        ad_tables = model.ad_tables(batch.ads, table)
        with torch.autocast(learner.device.type, torch.bfloat16, enabled=self._mixed_precision):
            logits, request = model(inputs, ad_tables, table)
        logits = logits.float() + learner.bias
        position_effects = learner.position_bias.index_select(0, inputs["position"].long())
        # Better ads get better slots, so a row whose ad is hidden would credit its slot with the ad's appeal.
        is_new = batch.ads["ad_is_new"][inputs["candidate_rows"]]
        logits = logits + torch.where(is_new, position_effects.detach(), position_effects)
        # Sampling the non-clicks raised the odds by 1 / rate; the model itself learns the true ones.
        logits = logits - inputs["rate"].log()
        if self._has_weeks:
            weeks = (self._rows.summary.last_time - inputs["time"]) // _WEEK
            logits = logits + self._week_bias.index_select(0, weeks.clamp(0, _WEEKS - 1).long())
        weight = inputs["weight"] * torch.where(is_new, self._evidence.index_select(0, inputs["ad"]), 1)
        total = binary_cross_entropy_with_logits(logits, inputs["click"], weight, reduction="sum")
        total = total + model.extra_loss(request, ad_tables, inputs)
        return total * (world_size() / len(batch.inputs["click"]))

    def _batches(self, steps: int) -> Iterator[Batch]:
        """Makes each batch during the step before it, on one thread so that the seed decides the order."""
        shuffled = self._rows.shuffled(self._plan.batch_size, self._random)

        def make(_: int) -> Batch:
            batch = self._batcher.batch(
                next(shuffled), counted=True, dropout=self._random, paired=self._paired
            )
            return batch.to(self._learner.device)

        return prefetch(make, range(steps), depth=1, threads=1)

    def _optimizer(self, model: CtrModel, steps: int) -> torch.optim.AdamW:
        """Dense layers have no prior, so they get weight decay, scaled to the length of the training."""
        learner, recipe = self._learner, model.recipe
        layers = [p for name, p in model.named_parameters() if _is_layer(name)]
        scalars = [*_scales(learner, model), learner.bias, learner.position_bias, self._week_bias]
        decay = 0 if learner.is_continued else recipe.decay / (recipe.layer_rate * max(steps, _MIN_STEPS))
        groups = [
            {"params": scalars, "lr": _SCALAR_RATE},
            {"params": layers, "lr": recipe.layer_rate, "weight_decay": decay},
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
