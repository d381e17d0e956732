"""A trained CTR model as three graphs: the ad part, and the rest for many requests or for one."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.arrays import Arrays
from sightrank.features.vocabulary import write_vocabularies
from sightrank.limits import MAX_CANDIDATES
from sightrank.registry.model_card import AD_GRAPH, EMBEDDINGS, REQUEST_GRAPH, ROWS_GRAPH, VOCABULARIES
from sightrank_export.graphs import check_graph, export_graph
from sightrank_training.ctr.batches import tensors
from sightrank_training.ctr.data.layout import is_tokens
from sightrank_training.ctr.data.selection import Selection, rows_of
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.models.fields import Tensors

# On logits, so that a pCTR moves by at most a quarter of it.
_TOLERANCE = 3e-5
_SIZES = (1, 2, MAX_CANDIDATES)


class AdPart(nn.Module):
    """Each ad's stored rows. The model's bias and the calibration's offset join the ad's own bias."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model, self.ad_statistics = learner.model, learner.ad_statistics
        self._calibration = learner.calibration
        self._bias = learner.bias.item()

    def forward(self, inputs: Tensors) -> Tensors:
        ads = self.model.fields.describe(inputs) | self.ad_statistics(inputs)
        tables = self.model.ad_tables(ads, inputs["embeddings"])
        offsets = self._calibration.offsets((ads["ad_impressions"] == 0).float())
        bias, vectors = offsets[:, None] / self._calibration.scale + self._bias, tables["ad_vector"]
        return tables | {"ad_vector": vectors + nn.functional.pad(bias, (vectors.shape[1] - 1, 0))}


class Scoring(nn.Module):
    """The request part and the join. It gathers the candidates' rows from the whole ad tables."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model = learner.model
        self._scale = learner.calibration.scale

    def forward(self, inputs: Tensors) -> Tensor:
        tables = {name: table for name, table in inputs.items() if name.startswith("ad_")}
        return self._scale * self.model.score(inputs, tables, inputs["embeddings"])


def export_model(learner: Learner, rows: Selection, ads: Arrays, folder: Path) -> None:
    """Writes what a scorer loads. It raises unless ONNX agrees with torch, on real rows, at every size."""
    embeddings = {"embeddings": learner.posterior.means()}
    np.save(folder / EMBEDDINGS, embeddings["embeddings"].numpy())
    write_vocabularies(folder / VOCABULARIES, learner.layout.vocabularies)
    translation = learner.layout.translation(rows.dataset.vocabularies, rows.dataset.token_count)
    block, random = next(iter(rows)), np.random.default_rng(0)

    def drawn(arrays: Arrays, prefix: str | tuple[str, ...], count: int) -> Tensors:
        chosen = {name: array for name, array in arrays.items() if name.startswith(prefix)}
        some = rows_of(chosen, random.integers(len(next(iter(arrays.values()))), size=count))
        # A traced length of 1 would be taken for a constant.
        some |= {
            name: np.pad(array, ((0, 0), (0, 0), (0, 1)))
            for name, array in some.items()
            if array.ndim == 3 and array.dtype.kind == "i"
        }
        return tensors(
            {name: translation[array] if is_tokens(name) else array for name, array in some.items()}
        )

    ad_part = AdPart(learner).eval()
    samples = [drawn(ads, "ad_", count) | embeddings for count in (3, *_SIZES)]
    with torch.no_grad():
        tables = ad_part(samples[-1])
    _export(ad_part, samples, list(tables), folder / AD_GRAPH, {"ad_": "ads"})

    def scoring_inputs(requests: int, candidates: int, owners: bool) -> Tensors:
        request = drawn(block, ("request_", "histories"), requests)
        if "histories" in request:
            request["histories"] %= MAX_CANDIDATES
        inputs: Tensors = tables | request | drawn(block, "candidate_", candidates) | embeddings
        inputs["candidates"] = torch.from_numpy(random.integers(MAX_CANDIDATES, size=candidates))
        return inputs | (
            {"owners": torch.from_numpy(random.integers(requests, size=candidates))}
            if owners and request
            else {}
        )

    axes = {"ad_": "ads", "candidate": "candidates", "owners": "candidates"}
    samples = [scoring_inputs(1, count, owners=False) for count in (5, *_SIZES)]
    _export(Scoring(learner), samples, ["logits"], folder / REQUEST_GRAPH, axes)
    samples = [
        scoring_inputs(requests, count, owners=True)
        for requests, count in ((3, 5), *zip((1, 2, 64), _SIZES, strict=True))
    ]
    _export(
        Scoring(learner),
        samples,
        ["logits"],
        folder / ROWS_GRAPH,
        axes | {"request_": "requests", "histories": "requests"},
    )


def _export(
    module: nn.Module, samples: list[Tensors], outputs: list[str], path: Path, axes: dict[str, str]
) -> None:
    """`axes` names the first axis of the inputs with each prefix. The length of a list always varies."""
    dynamic: dict[str, dict[int, str]] = {}
    for name, tensor in samples[0].items():
        dynamic[name] = dict(enumerate(axis for prefix, axis in axes.items() if name.startswith(prefix)))
        if tensor.dim() == 3 and not tensor.is_floating_point():
            dynamic[name][2] = f"{name}_length"
    export_graph(module, samples[0], dynamic, outputs, path)
    for sample in samples[1:]:
        check_graph(module, path, sample, _TOLERANCE)
