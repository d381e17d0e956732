"""Trains a codebook: a warm-up without quantization, k-means, then soft quantization as β rises."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.arrays import Array
from sightrank.errors import Invalid
from sightrank.parallel import prefetch
from sightrank.progress import note, progress
from sightrank.spec import CodebookSpec
from sightrank_training.codebook.loss import recall
from sightrank_training.codebook.model import ANCHOR, FIRM_ANCHOR, CodebookModel
from sightrank_training.codebook.pairs import Pairs
from sightrank_training.codebook.plan import MIN_DESCRIPTIONS, plan_for
from sightrank_training.codebook.projection import Projection, aligned_projections
from sightrank_training.codebook.quantizer import Quantizer
from sightrank_training.distributed import average_gradients, from_first, gather, rank, world_size

_FIRST_BETA, _LAST_BETA = 1, 10
_HEAD_RATE = 3e-3
_CODEWORD_RATE = 3e-4
_BACKBONE_RATE = 2e-5
_PATIENCE_EPOCHS = 2
_MAX_HELD_OUT = 2_000
_MAX_PCA_ROWS = 20_000
_PREFETCH_BATCHES = 8
# With fewer pictures than this, equal vectors may just be copies of one picture.
_MIN_PICTURES_TO_DIFFER = 16
# IDs that recover the vectors this well have lost nothing, however few codewords they use.
_NEGLIGIBLE_ERROR = 0.05


class Collapsed(Invalid):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"the codebook collapsed and was not published: {symptom}. Check that the pictures differ, "
            "or try another codebook.image_model, fewer codebook.codewords, or codebook.fine_tune = false."
        )


@dataclass(frozen=True)
class TrainedCodebook:
    """The result, on the CPU. Fine-tuned backbones are changed in place, in the `Pairs` that hold them."""

    projection: Projection
    quantizer: Quantizer
    usage: list[list[int]]
    metrics: dict[str, float]
    history: list[dict[str, Any]]


def train_codebook(spec: CodebookSpec, pairs: Pairs, device: torch.device) -> TrainedCodebook:
    """Call it on every rank, with the same pairs."""
    return _Trainer(spec, pairs, device).run()


class _Trainer:
    def __init__(self, spec: CodebookSpec, pairs: Pairs, device: torch.device) -> None:
        self._spec = spec
        self._pairs = pairs.to(device)
        self._device = device
        self._plan = plan_for(spec, len(pairs.described))
        self._random = np.random.default_rng(spec.seed)
        self._rows = self._random.permutation(len(pairs.described))
        described = self._rows[pairs.described[self._rows]]
        held_out = min(max(len(described) // 10, 8), _MAX_HELD_OUT)
        self._held_out = described[: held_out if len(described) >= MIN_DESCRIPTIONS else 0]
        self._training = np.setdiff1d(self._rows, self._held_out)
        self._history: list[dict[str, Any]] = []
        self._model = self._initial_model().to(device)

    def run(self) -> TrainedCodebook:
        quantizer, epochs = self._model.quantizer, self._plan.epochs
        supervised = len(self._held_out) > 0
        if supervised:
            self._stage("warm-up", [None] * epochs)
        else:
            note(f"Fewer than {MIN_DESCRIPTIONS} pictures have a description, so only the pictures count.")

        vectors = self._vectors()
        quantizer.load_state_dict(from_first(lambda: self._fitted_codewords(vectors)))
        initial_usage = usage = self._usage(vectors)
        if supervised and quantizer.sizes and self._spec.quantization == "soft":
            # The βs are spaced from the last one, so that a single epoch uses the highest.
            self._stage("quantized", np.geomspace(_LAST_BETA, _FIRST_BETA, epochs)[::-1].tolist())
            vectors = self._vectors()
            usage = self._usage(vectors)
        if (error := self._quantization_error(vectors)) > _NEGLIGIBLE_ERROR:
            check_usage(initial_usage, usage)

        metrics = {"pictures": len(vectors), "quantization_error": error}
        if supervised:
            metrics |= {"held_out_pairs": len(self._held_out), **self._validate(hard=True)}
        self._pairs.cpu()
        return TrainedCodebook(self._model.pictures.cpu(), quantizer.cpu(), usage, metrics, self._history)

    def _initial_model(self) -> CodebookModel:
        spec, rows = self._spec, self._rows[:_MAX_PCA_ROWS]
        pictures, texts = (torch.cat(parts).cpu() for parts in zip(*self._features(rows), strict=True))
        if not (pictures.isfinite().all() and texts.isfinite().all()):
            raise Collapsed("a backbone gives numbers that are not finite")
        paired = self._pairs.described[rows] & ~np.isin(rows, self._held_out) & (len(self._held_out) > 0)

        def build() -> CodebookModel:
            with torch.random.fork_rng([]):
                torch.manual_seed(spec.seed)
                projections = aligned_projections(
                    pictures, texts, torch.from_numpy(paired), spec.width, self._pairs.stages
                )
            quantizer = Quantizer(spec.width, self._plan.sizes, spec.coarse)
            anchor = FIRM_ANCHOR if self._pairs.knows_text else ANCHOR
            return CodebookModel(*projections, quantizer, 0 if spec.fine_tune else anchor)

        return from_first(build)

    def _stage(self, name: str, betas: Sequence[float | None]) -> None:
        """Runs an epoch for each β, and ends with the weights that did best on the held-out pairs."""
        model, warm_up = self._model, betas[0] is None
        everything = nn.ModuleList([model, self._pairs])
        heads = [model.pictures.change, model.texts.change, model.contrastive.log_scale]
        groups = heads, model.quantizer.parameters(), self._pairs.parameters()
        rates = _HEAD_RATE if warm_up else _HEAD_RATE / 10, _CODEWORD_RATE, _BACKBONE_RATE
        optimizer = torch.optim.Adam(
            [{"params": p, "lr": rate} for p, rate in zip(groups, rates, strict=True)]
        )
        best_loss, best_epoch, best_state = math.inf, 0, None
        size = min(self._plan.batch_size, len(self._training))
        steps = len(self._training) // size
        with progress(f"Training the codebook ({name})", steps * len(betas)) as advance:
            for epoch, beta in enumerate(betas, 1):
                batches = np.split(self._random.permutation(self._training)[: steps * size], steps)
                total = torch.zeros(1, device=self._device)
                for rows, inputs in self._shares(batches):
                    optimizer.zero_grad()
                    total += self._backward(rows, inputs, beta)
                    average_gradients(everything.parameters())
                    optimizer.step()
                    advance(1)
                loss, scores = float(gather(total).mean()) / steps, self._validate(hard=not warm_up)
                self._history.append({"stage": name, "epoch": epoch, "beta": beta, "loss": loss, **scores})
                if scores["held_out_loss"] < best_loss:
                    best_loss, best_epoch = scores["held_out_loss"], epoch
                    best_state = copy.deepcopy(everything.state_dict())
                elif warm_up and epoch - best_epoch >= _PATIENCE_EPOCHS:
                    advance(steps * (len(betas) - epoch))
                    break
        if best_state is None:
            raise Collapsed("training diverged")
        everything.load_state_dict(best_state)

    def _backward(self, rows: Array, inputs: dict[str, Tensor], beta: float | None) -> Tensor:
        pictures, texts = self._pairs(inputs)
        described = torch.from_numpy(self._pairs.described[rows]).to(self._device)
        loss = self._model.loss(pictures, texts, described, beta)
        loss.backward()
        return loss.detach()

    def _shares(self, batches: Sequence[Array]) -> Iterator[tuple[Array, dict[str, Tensor]]]:
        """This rank's part of each batch. A batch that does not divide evenly repeats its first rows."""
        ranks = world_size()
        shares = [np.resize(rows, (ranks, math.ceil(len(rows) / ranks)))[rank()] for rows in batches]
        for rows, inputs in zip(shares, prefetch(self._pairs.load, shares, _PREFETCH_BATCHES), strict=True):
            yield rows, {name: tensor.to(self._device) for name, tensor in inputs.items()}

    @torch.no_grad()
    def _features(self, rows: Array) -> Iterator[tuple[Tensor, Tensor]]:
        """The backbones' picture and text features, batch by batch, the same on every rank."""
        batches = np.array_split(rows, math.ceil(len(rows) / self._plan.batch_size))
        for batch, (_, inputs) in zip(batches, self._shares(batches), strict=True):
            pictures, texts = self._pairs(inputs)
            yield gather(pictures)[: len(batch)], gather(texts)[: len(batch)]

    @torch.no_grad()
    def _vectors(self) -> Tensor:
        vectors = torch.cat([self._model.pictures(pictures) for pictures, _ in self._features(self._rows)])
        if not vectors.isfinite().all():
            raise Collapsed("training diverged")
        if len(vectors) >= _MIN_PICTURES_TO_DIFFER and vectors.var(0).sum() < 1e-6:
            raise Collapsed(f"all {len(vectors)} pictures have the same vector")
        return vectors

    @torch.no_grad()
    def _validate(self, hard: bool) -> dict[str, float]:
        pictures, texts = (torch.cat(parts) for parts in zip(*self._features(self._held_out), strict=True))
        pictures, texts = self._model.pictures(pictures), self._model.texts(texts)
        if hard:
            _, pictures = self._model.quantizer.hard(pictures)
        loss = float(self._model.contrastive.of(pictures, texts))
        scores = {"held_out_loss": loss, "recall_at_10": recall(pictures, texts, 10)}
        # Ranks on unlike hardware must still stop at the same epoch.
        return from_first(lambda: scores)

    def _fitted_codewords(self, vectors: Tensor) -> dict[str, Tensor]:
        self._model.quantizer.fit(vectors, self._spec.seed)
        return {name: tensor.cpu() for name, tensor in self._model.quantizer.state_dict().items()}

    @torch.no_grad()
    def _usage(self, vectors: Tensor) -> list[list[int]]:
        columns = zip(*(self._model.quantizer.hard(part)[0] for part in vectors.split(4096)), strict=True)
        return [
            torch.cat(column).bincount(minlength=size).tolist()
            for column, size in zip(columns, self._plan.sizes, strict=True)
        ]

    @torch.no_grad()
    def _quantization_error(self, vectors: Tensor) -> float:
        sample = vectors[:_MAX_PCA_ROWS]
        return float((self._model.quantizer.hard(sample)[1] - sample).square().sum(1).mean())


def check_usage(initial: list[list[int]], final: list[list[int]]) -> None:
    """Refuses a collapse. It compares with k-means, since duplicate pictures rightly leave codewords idle."""
    for position, (before, after) in enumerate(zip(initial, final, strict=True)):
        if (used := np.count_nonzero(after)) <= np.count_nonzero(before) / 4:
            raise Collapsed(f"visual ID {position} uses only {used} of its {len(after)} codewords")
