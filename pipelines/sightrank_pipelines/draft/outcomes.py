"""How often a log's rows, and the values of its keys, were shown and clicked."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sightrank.arrays import Array
from sightrank.tables import sql
from sightrank.tables.cells import cell
from sightrank.tables.sources import Source
from sightrank_pipelines.draft.columns import Column, Scan, text_of

_BATCH_ROWS = 500_000


class Totals(NamedTuple):
    """The clicks and impressions of each row or of each value, counted over the share `coverage` of a log."""

    clicks: Array
    shown: Array
    coverage: float = 1.0

    @classmethod
    def of_rows(cls, clicks: Array, shown: Array, coverage: float = 1.0) -> "Totals":
        """A row that training would reject counts for nothing."""
        is_good = (clicks >= 0) & (clicks <= shown) & np.isfinite(shown)
        return cls(np.where(is_good, clicks, 0), np.where(is_good, shown, 0), coverage)

    def by(self, codes: Array, size: int) -> "Totals":
        """Sums the entries that have the same code, and drops those whose code is -1."""
        clicks, shown = (np.bincount(codes + 1, counts, size + 1)[1:] for counts in (self.clicks, self.shown))
        return Totals(clicks, shown, self.coverage)


class Outcomes:
    """`click` is the clicked share of each sampled row's `weight`, which counts its impressions too."""

    def __init__(self, scan: Scan, label: Column, impressions: Column | None, weight: Column | None) -> None:
        self._scan, self._label, self._impressions = scan, label, impressions
        self.is_report = impressions is not None
        ones = np.ones(len(label.codes))
        counts = (label.counts, impressions.counts) if impressions else (label.labels, ones)
        self.rows = Totals.of_rows(*counts)
        self.click: Array = self.rows.clicks / np.where(self.rows.shown, self.rows.shown, 1)
        self.weight: Array = self.rows.shown * (np.fmax(weight.numbers, 0) if weight else ones)
        self.rate = float(self.weight @ self.click / (self.weight.sum() or 1))

    def totals(self, keys: Collection[Column]) -> dict[Column, Totals]:
        """Totals each key's sampled values over all scanned rows, since a sample has few rows of each."""
        coverage = self._scan.coverage
        if self._scan.stride == 1 or not keys:
            rows = self.rows._replace(coverage=coverage)
            return {key: rows.by(key.codes, len(key.values)) for key in keys}
        sums = {key: np.zeros((2, len(key.values))) for key in keys}
        for source in self._scan.sources:
            self._add(source, {key: total for key, total in sums.items() if source.find(key.name)})
        return {key: Totals(total[0], total[1], coverage) for key, total in sums.items()}

    def _add(self, source: Source, sums: dict[Column, Array]) -> None:
        counted = [self._label, self._impressions] if self._impressions else [self._label]
        if not all(source.find(column.name) for column in counted):
            return
        cells = [
            cell(source, str(source.find(c.name)), "count" if self.is_report else "label") for c in counted
        ]
        counts = [f"({reading.value})::DOUBLE" for reading in cells] + ["1.0::DOUBLE"]
        selected = ", ".join(counts[:2] + [text_of(source, str(source.find(key.name))) for key in sums])

        def query(rows: str) -> str:
            return f"SELECT {selected} FROM (FROM {rows} LIMIT {self._scan.rows_per_file})"

        with sql.connect() as connection:
            for batch in source.batches(connection, query, _BATCH_ROWS):
                rows = Totals.of_rows(*(batch.column(i).to_numpy(zero_copy_only=False) for i in (0, 1)))
                for (key, total), texts in zip(sums.items(), batch.columns[2:], strict=True):
                    codes = pc.index_in(texts, pa.array(key.values, texts.type)).fill_null(-1).to_numpy()
                    total += rows.by(codes, len(key.values))[:2]
