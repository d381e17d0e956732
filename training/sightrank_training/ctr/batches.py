"""Turns rows into a model's inputs, with only the ads and embedding rows that the batch uses."""

from copy import copy
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sightrank.arrays import Array, Arrays
from sightrank.features.pairs import Pairs, recent_rows
from sightrank.parallel import batched
from sightrank_training.ctr.data.dataset import Dataset
from sightrank_training.ctr.data.selection import rows_of
from sightrank_training.ctr.learner import Learner
from sightrank_training.ctr.pair_counting import PairCounter
from sightrank_training.tensors import Tensors, tensors

_RARE_USER_DROPOUT = 0.1
_OF_ADS = ("request_histories", "recent_rows")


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
        self._learner, self.dataset = learner, dataset
        self._spec, self._token_tensors = dataset.spec, dataset.token_tensors
        self.translation = learner.layout.translation(dataset.vocabularies, dataset.token_count)
        self.counter: PairCounter | None = None
        """Set if the learner's pairs were counted on this dataset."""
        self._ad_count, self._ad_numbers = len(dataset.ads), dataset.ad_numbers
        self._ad_tokens = self.translation[dataset.ad_tokens]
        self._tokens = Renumbering(len(learner.layout), learner.model.fields.blocks.end)
        self._ads = Renumbering(2 * self._ad_count, 1)
        self.reduced_ads = self._reduced(self._translated(ads))

    def with_ads(self, changed: Arrays) -> "Batcher":
        """A copy in which these tensors replace those of `reduced_ads`."""
        other = copy(self)
        other.reduced_ads = self.reduced_ads | changed
        other._ad_tokens = np.ascontiguousarray(other.reduced_ads["ad_categories"][:, 0])
        return other

    def _translated(self, arrays: Arrays) -> Arrays:
        tokens = self._token_tensors & arrays.keys()
        return arrays | {name: self.translation.take(arrays[name]) for name in tokens}

    @torch.no_grad()
    def _reduced(self, ads: Arrays) -> Arrays:
        fields, device = self._learner.model.fields, self._learner.device
        chunks = batched(range(self._ad_count), 20_000)
        parts = [fields.reduce(tensors(rows_of(ads, np.array(chunk)), device)) for chunk in chunks]
        return {name: torch.cat([part[name].cpu() for part in parts]).numpy() for name in parts[0]}

    def inputs(self, rows: Arrays, with_recent: bool) -> Arrays:
        inputs = self._translated(rows) | {"impression_times": rows["time"].astype(np.int64)}
        if with_recent and "request_histories" in rows:
            inputs["recent_rows"] = recent_rows(rows["request_histories"])
        return inputs

    def pair_inputs(self, pairs: Pairs, inputs: Arrays, is_hidden: Array | bool, counted: bool) -> Arrays:
        """An ad whose ID is hidden has no counts, like a new one, but it may still be in a history."""
        ads, count = inputs["ad"], len(inputs["ad"])
        values = pairs.values(inputs, self._ad_tokens)
        places = pairs.find(pairs.keys_of(values, np.where(is_hidden, 0, self._ad_tokens[ads])))
        counter = self.counter if counted else None
        counts = counter.out_of_fold(places, inputs) if counter else pairs.counts.take(places, 0)
        numbered = inputs | {name: self._ad_numbers.take(inputs[name]) for name in _OF_ADS if name in inputs}
        return {
            "pair_counts": counts,
            "pair_flags": pairs.flags(numbered, self._ad_numbers[ads], np.arange(count)),
        }

    def batch(
        self,
        rows: Arrays,
        counted: bool = False,
        dropout: np.random.Generator | None = None,
        paired: bool = False,
        as_new: bool = False,
    ) -> Batch:
        """Makes a batch. With `dropout`, IDs are hidden at random, so the unknown rows come to mean "new".

        If it is `paired` too, every row comes twice: with its ad's ID, and without. Rows that were `counted`
        among the pairs see only the other folds. `as_new` hides every ad's ID.
        """
        learner, data, count = self._learner, self._spec.data, len(rows["ad"])
        if paired:
            rows = rows_of(rows, np.tile(np.arange(count), 2))
        inputs, candidates = (
            self.inputs(rows, bool(learner.model.parts)),
            rows["ad"] + self._ad_count * as_new,
        )
        recipe = learner.model.recipe
        if dropout:
            hidden = np.arange(2 * count) >= count if paired else dropout.random(count) < recipe.ad_dropout
            candidates = candidates + self._ad_count * hidden
            if data.user_id:
                # Rare users are hidden more often, because new users resemble them most.
                users = inputs["request_categories"][:, 0]
                impressions = learner.layout.counts[users].clip(min=1e-3)
                hidden = dropout.random(len(users)) < recipe.user_dropout + _RARE_USER_DROPOUT / impressions
                users[hidden] = learner.layout.vocabularies[data.user_id].unknown
        if learner.pairs:
            inputs |= self.pair_inputs(learner.pairs, inputs, candidates >= self._ad_count, counted)
        wanted = {"candidate_rows": candidates} | {name: inputs[name] for name in _OF_ADS if name in inputs}
        indices, wanted = self._ads(wanted)
        ads = rows_of(self.reduced_ads, indices % self._ad_count)
        ads["ad_categories"][indices >= self._ad_count, 0] = learner.layout.vocabularies[data.ad_id].unknown
        statistics = learner.ad_statistics(tensors(ads))
        table_rows, tokens = self._tokens(
            {name: array for name, array in (ads | inputs).items() if name in self._token_tensors}
        )
        ads, inputs = (
            {name: tokens.get(name, part[name]) for name in part} for part in (ads, inputs | wanted)
        )
        return Batch(torch.from_numpy(table_rows), tensors(ads) | statistics, tensors(inputs))
