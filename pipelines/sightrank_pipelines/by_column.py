"""`evaluate --by`: sorts a log's rows into groups by a column, or by a feature of their ads."""

import time
from collections import defaultdict
from itertools import count, pairwise

import numpy as np
import pyarrow as pa

from sightrank.arrays import Array
from sightrank.clock import DAY
from sightrank.features.types import distinct
from sightrank.tables.cells import Kind
from sightrank.tables.formats import missing_column
from sightrank.tables.sources import spelling
from sightrank.tables.table import RAW, Table
from sightrank.verdicts import Breakdown, Sample, break_down
from sightrank_service.scoring.predictor import Predictor

_EMPTY, _OTHERS = "(empty)", "(all others)"
_MAX_VALUES, _MAX_NUMBERS, _RANGES = 1_000, 24, 10


class ByColumn:
    """The log's time is grouped by day, and a measure with many values into ranges."""

    def __init__(self, predictor: Predictor, log: Table, name: str) -> None:
        schema, self._predictor = predictor.schema, predictor
        ad_columns = predictor.model.card.details.ad_columns
        known = {spelling(each): each for each in (*ad_columns, *schema.features, schema.data.time or "")}
        self._name = name = known.get(spelling(name), name)
        if not log.has(name) and name not in ad_columns:
            raise missing_column(log.sources[0], name, [schema.data.ad_id])
        self.kinds: dict[str, Kind] = {name: "time"} if name == schema.data.time else {}
        self.raw = [name] if log.has(name) and not self.kinds else []
        self._is_number = name in schema.names(type="number")
        self._numbers, self._parts = defaultdict[str, int](count().__next__), list[Array]()

    def add(self, batch: pa.RecordBatch) -> None:
        values, places = self._values(batch)
        self._parts.append(np.array([self._numbers[value.strip() or _EMPTY] for value in values])[places])

    def _values(self, batch: pa.RecordBatch) -> tuple[list[str], Array]:
        """The batch's distinct values, and each row's place among them."""
        if self.raw:
            texts, places = distinct(batch[RAW + self._name])
            return [text or "" for text in texts], places
        if self.kinds:
            days, places = np.unique(batch[self._name].to_numpy(False) // DAY, return_inverse=True)
            return [
                "" if np.isnan(d) else time.strftime("%Y-%m-%d", time.gmtime(d * DAY)) for d in days
            ], places
        ad_ids, places = distinct(batch[self._predictor.schema.data.ad_id])
        ads = self._predictor.find_ads(ad_ids)
        values = (ads[ad_id].features.get(self._name, "") if ad_id in ads else "" for ad_id in ad_ids)
        return ["|".join(map(str, each)) if isinstance(each, list) else str(each) for each in values], places

    def break_down(self, sample: Sample) -> Breakdown:
        groups, names = np.concatenate(self._parts), list(self._numbers)
        if (numbers := self._as_measures(names)) is not None:
            groups, names = _in_ranges(numbers[groups])
        else:
            sizes = np.bincount(groups, sample.rows.weight)
            order = np.argsort(names if self.kinds else -sizes, kind="stable")
            groups = np.minimum(order.argsort(), _MAX_VALUES)[groups]
            names = [names[place] for place in order[:_MAX_VALUES]] + [_OTHERS] * (len(names) > _MAX_VALUES)
        return break_down(sample, groups, names, self._name)

    def _as_measures(self, names: list[str]) -> Array | None:
        """The values as numbers, unless they are few or could be IDs."""
        try:
            numbers = np.array([np.nan if name == _EMPTY else float(name) for name in names])
        except ValueError:
            return None
        finite = numbers[np.isfinite(numbers)]
        return numbers if len(finite) > _MAX_NUMBERS and (self._is_number or (finite % 1).any()) else None


def _in_ranges(numbers: Array) -> tuple[Array, list[str]]:
    """Ranges with about equal numbers of rows. Each includes its upper end."""
    known = np.isfinite(numbers)
    quantiles = np.quantile(numbers[known], np.linspace(0, 1, _RANGES + 1), method="inverted_cdf")
    edges = np.r_[quantiles[0], np.unique(quantiles[1:])]
    names = [f"{low:.10g} to {high:.10g}" for low, high in pairwise(edges)]
    groups = np.where(known, edges[1:].searchsorted(numbers), len(names))
    return groups, names + [_EMPTY] * (not known.all())
