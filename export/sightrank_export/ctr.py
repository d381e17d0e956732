"""A trained CTR model as three graphs: the ad part, and the rest for many requests or for one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.arrays import Array, Arrays
from sightrank.features.pairs import pair_names, recent_rows
from sightrank.features.types import SIDES
from sightrank.features.vocabulary import write_vocabularies
from sightrank.graphs import Graph
from sightrank.limits import MAX_CANDIDATES
from sightrank.registry.model_card import AD_GRAPH, EMBEDDINGS, REQUEST_GRAPH, ROWS_GRAPH, VOCABULARIES
from sightrank.registry.signatures import Signature
from sightrank_export.graphs import check_graph, export_graph
from sightrank_training.ctr.data.selection import Selection, rows_of
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.lookalikes import appearances
from sightrank_training.tensors import Tensors, tensors

# This is on logits. A pCTR moves by at most a quarter as much.
_TOLERANCE = 3e-5
_SIZES = (1, 2, MAX_CANDIDATES)


class AdPart(nn.Module):
    """Gives each ad's stored rows, with the model's bias, the calibration and its lookalikes added in."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model, self.ad_statistics = learner.model, learner.ad_statistics
        self._calibration = learner.calibration
        self._spec, self._lookalikes = learner.spec, learner.lookalikes
        self._bias = learner.bias.item()

    def forward(self, inputs: Tensors) -> Tensors:
        ads = self.model.fields.reduce(inputs) | self.ad_statistics(inputs)
        tables = self.model.ad_tables(ads, inputs["embeddings"])
        is_new = ads["ad_is_new"].float()
        biases = self._calibration.offsets(is_new) / self._calibration.scale + self._bias
        if self._lookalikes and (vectors := appearances(self._spec, ads)) is not None:
            biases = biases + is_new * self._lookalikes.biases(vectors)
        return self.model.with_bias(tables, biases[:, None])


class Scoring(nn.Module):
    """The request part and the join. It gathers the candidates' rows from the whole ad tables."""

    def __init__(self, learner: Learner, tables: Iterable[str]) -> None:
        super().__init__()
        self.model, self._tables = learner.model, list(tables)
        self._scale = learner.calibration.scale

    def forward(self, inputs: Tensors) -> Tensor:
        tables = {name: inputs[name] for name in self._tables}
        return self._scale * self.model.score(inputs, tables, inputs["embeddings"])


def export_model(learner: Learner, rows: Selection, ads: Arrays, folder: Path) -> dict[str, Signature]:
    """Writes what a scorer loads, and returns each graph's signature.

    It raises unless ONNX agrees with torch on real rows, at the smallest and the largest size.
    """
    spec, dataset, embeddings = learner.spec, rows.dataset, {"embeddings": learner.posterior.means()}
    np.save(folder / EMBEDDINGS, embeddings["embeddings"].numpy())
    write_vocabularies(folder / VOCABULARIES, learner.layout.vocabularies)
    translation = learner.layout.translation(dataset.vocabularies, dataset.token_count)
    block, random, signatures = next(iter(rows)), np.random.default_rng(0), {}
    request, candidate = ({name: block[name] for name in spec.tensors(s)} for s in SIDES if s != "ad")
    if spec.names("ad", "time"):
        candidate["impression_times"] = block["time"].astype(np.int64)
    if "tower" in learner.model.parts and "request_histories" in block:
        request["recent_rows"] = recent_rows(block["request_histories"])
    if learner.pairs:
        learner.pairs.save(folder)
        pairs, flags = map(len, pair_names(spec))
        candidate["pair_counts"] = learner.pairs.counts[
            random.integers(len(learner.pairs.keys), size=(64, pairs))
        ]
        candidate["pair_flags"] = random.integers(2, size=(64, flags)).astype(np.float32)

    def sample(arrays: Arrays, count: int) -> Tensors:
        some = rows_of(arrays, random.integers(min(map(len, arrays.values()), default=1), size=count))
        for name, array in some.items():
            array = translation[array] if name in dataset.token_tensors else array
            # The tracer would take a list's length of 1 for a constant.
            some[name] = np.pad(array, ((0, 0), (0, 0), (0, 1))) if _is_lists(name, array) else array
        return tensors(some)

    def export(name: str, part: nn.Module, samples: list[Tensors], outputs: list[str], **axes: Any) -> None:
        """`axes` gives the inputs whose first axis has each name. The length of a list always varies."""
        dynamic = {
            key: {0: axis for axis, keys in axes.items() if key in keys}  # noqa: B035
            | ({2: f"{key}_length"} if _is_lists(key, tensor.numpy()) else {})
            for key, tensor in samples[0].items()
        }
        export_graph(part, samples[0], dynamic, outputs, folder / name)
        for inputs in samples[1:]:
            check_graph(part, folder / name, inputs, _TOLERANCE)
        signatures[name] = Signature.of(Graph(folder / name), spec)

    ad_part, samples = AdPart(learner).eval(), [sample(ads, count) | embeddings for count in (3, *_SIZES)]
    with torch.no_grad():
        tables: Tensors = ad_part(samples[-1])
    export(AD_GRAPH, ad_part, samples, list(tables), ads=ads)

    def scoring_inputs(requests: int, candidates: int, with_request_rows: bool) -> Tensors:
        inputs = tables | sample(request, requests) | sample(candidate, candidates) | embeddings
        for name in inputs.keys() & {"request_histories", "recent_rows"}:
            inputs[name] %= MAX_CANDIDATES
        inputs["candidate_rows"] = torch.from_numpy(random.integers(MAX_CANDIDATES, size=candidates))
        if with_request_rows and request:
            inputs["request_rows"] = torch.from_numpy(random.integers(requests, size=candidates))
        return inputs

    scoring, per_candidate = Scoring(learner, tables), [*candidate, "candidate_rows", "request_rows"]
    samples = [scoring_inputs(1, count, False) for count in (5, *_SIZES)]
    export(REQUEST_GRAPH, scoring, samples, ["logits"], ads=tables, candidates=per_candidate)
    samples = [scoring_inputs(*counts, True) for counts in zip((3, 1, 2, 64), (5, *_SIZES), strict=True)]
    export(ROWS_GRAPH, scoring, samples, ["logits"], ads=tables, candidates=per_candidate, requests=request)
    return signatures


def _is_lists(name: str, array: Array) -> bool:
    return array.ndim == 3 and array.dtype.kind == "i" and name != "recent_rows"
