"""Turns rows into a model's inputs, with only the ads and embedding rows that the batch uses."""

from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sightrank.arrays import Array, Arrays
from sightrank.parallel import batched
from sightrank_training.ctr.data.dataset import Dataset
from sightrank_training.ctr.data.selection import rows_of
from sightrank_training.ctr.learner import Learner
from sightrank_training.tensors import Tensors, tensors

_AD_DROPOUT, _USER_DROPOUT = 0.25, 0.1


class Batch(NamedTuple):
    """`rows` are rows of the embedding table. Tokens in `ads` and `inputs` are indices into them."""

    rows: Tensor
    ads: Tensors
    inputs: Tensors

    def to(self, device: torch.device) -> "Batch":
        if device.type != "cuda":
            return self
        torch.cuda.set_device(device)  # each thread has its own, and would otherwise pin through GPU 0

        def moved(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True)

        ads, inputs = ({name: moved(t) for name, t in part.items()} for part in (self.ads, self.inputs))
        return Batch(moved(self.rows), ads, inputs)


class Renumbering:
    """Does `np.unique(return_inverse=True)` without sorting. Numbers under `fixed` keep their values."""

    def __init__(self, size: int, fixed: int) -> None:
        self._scratch = np.zeros(size, np.int32)
        self._lock = Lock()
        self._fixed = np.arange(fixed)

    def __call__(self, arrays: Arrays) -> tuple[Array, Arrays]:
        numbers = np.concatenate([array.ravel() for array in arrays.values()], dtype=np.int64)
        with self._lock:  # validation makes its batches while the next training batch is being made
            self._scratch[numbers] = indices = np.arange(len(numbers), dtype=np.int32)
            self._scratch[self._fixed] = -1
            distinct = np.concatenate([self._fixed, numbers[self._scratch.take(numbers) == indices]])
            self._scratch[distinct] = np.arange(len(distinct))
            return distinct, {name: self._scratch.take(array) for name, array in arrays.items()}


class Batcher:
    def __init__(self, learner: Learner, dataset: Dataset, ads: Arrays) -> None:
        self._learner = learner
        self._spec, self._token_tensors = dataset.spec, dataset.token_tensors
        self.translation = learner.layout.translation(dataset.vocabularies, dataset.token_count)
        self._ad_count = len(dataset.ads)
        self._tokens = Renumbering(len(learner.layout), learner.model.fields.blocks.end)
        self._ads = Renumbering(2 * self._ad_count, 1)
        self._encoded_ads = self._reduced(self._translated(ads))

    def _translated(self, arrays: Arrays) -> Arrays:
        tokens = self._token_tensors & arrays.keys()
        return arrays | {name: self.translation.take(arrays[name]) for name in tokens}

    @torch.no_grad()
    def _reduced(self, ads: Arrays) -> Arrays:
        fields, device = self._learner.model.fields, self._learner.device
        chunks = batched(range(self._ad_count), 20_000)
        parts = [fields.reduce(tensors(rows_of(ads, np.array(chunk)), device)) for chunk in chunks]
        return {name: torch.cat([part[name].cpu() for part in parts]).numpy() for name in parts[0]}

    def batch(self, rows: Arrays, dropout: np.random.Generator | None = None, paired: bool = False) -> Batch:
        """Makes a batch. With `dropout`, IDs are hidden at random, so the unknown rows come to mean "new".

        If it is `paired` too, every row comes twice: with its ad's ID, and without.
        """
        learner, data, count = self._learner, self._spec.data, len(rows["ad"])
        if paired:
            rows = rows_of(rows, np.tile(np.arange(count), 2))
        inputs, candidates = self._translated(rows), rows["ad"]
        if dropout:
            hidden = np.arange(2 * count) >= count if paired else dropout.random(count) < _AD_DROPOUT
            candidates = candidates + self._ad_count * hidden
            if data.user_id:
                # Rare users are hidden more often, because new users resemble them most.
                users = inputs["request_categories"][:, 0]
                hidden = dropout.random(len(users)) * learner.layout.counts[users] < _USER_DROPOUT
                users[hidden] = learner.layout.vocabularies[data.user_id].unknown
        wanted = {"candidate_rows": candidates} | (
            {"request_histories": rows["request_histories"]} if "request_histories" in rows else {}
        )
        indices, wanted = self._ads(wanted)
        ads = rows_of(self._encoded_ads, indices % self._ad_count)
        ads["ad_categories"][indices >= self._ad_count, 0] = learner.layout.vocabularies[data.ad_id].unknown
        statistics = learner.ad_statistics(tensors(ads))
        table_rows, tokens = self._tokens(
            {name: array for name, array in (ads | inputs).items() if name in self._token_tensors}
        )
        ads, inputs = (
            {name: tokens.get(name, part[name]) for name in part} for part in (ads, inputs | wanted)
        )
        return Batch(torch.from_numpy(table_rows), tensors(ads) | statistics, tensors(inputs))
