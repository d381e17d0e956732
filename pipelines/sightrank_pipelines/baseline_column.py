"""`evaluate --baseline`: reads another model's predictions from a log, and warns of an unfair comparison."""

import numpy as np
import pyarrow as pa

from sightrank.arrays import Array
from sightrank.errors import Invalid
from sightrank.progress import note
from sightrank.registry.model_card import ModelCard
from sightrank.tables.cells import Kind
from sightrank.tables.labels import label_kinds, position_column
from sightrank.tables.sources import spelling
from sightrank.tables.table import PLACE, Table
from sightrank.verdicts import BaselineComparison, Sample, compare_with_baseline

_CERTAIN = 1e-6
"""How far a prediction of exactly 0 or 1 is moved, since its log loss could be infinite."""
_NEEDED = "--baseline needs a column of another model's pCTRs, from 0 to 1"


class BaselineColumn:
    def __init__(self, card: ModelCard, log: Table, name: str) -> None:
        schema, self._log, self._name = card.schema, log, name
        others = [each for each, feature in schema.inputs.items() if feature.type != "number"]
        if not log.has(name) or spelling(name) in map(spelling, [*others, *label_kinds(schema.data)]):
            raise Invalid(f"{name!r} holds no predictions; {_NEEDED}")
        if position_column(schema, log):
            note(
                f"The model is scored at each row's position. That is fair only if {name} allows for it too."
            )
        self.kinds: dict[str, Kind] = {name: "number"}
        self._trained_until, self._time = card.details.training.until, schema.data.time
        if self._time and self._trained_until:
            self.kinds[self._time] = "time"
        self._parts, self._seen_rows = list[Array](), 0

    def add(self, batch: pa.RecordBatch) -> None:
        self._parts.append(pctr := batch[self._name].to_numpy(False))
        if len(bad := np.flatnonzero((pctr < 0) | (pctr > 1))):
            reason = f"{self._name} is {pctr[bad[0]]:g}"
            self._log.reject(batch[PLACE][int(bad[0])].as_py(), reason)
            fault = next((fault for fault in self._log.faults() if fault.endswith(reason)), reason)
            raise Invalid(f"{fault}; {_NEEDED}. Convert percentages or logits first.")
        if self._time in self.kinds:
            self._seen_rows += int((batch[self._time].to_numpy(False) <= self._trained_until).sum())

    def compare(self, sample: Sample) -> BaselineComparison:
        known = ~np.isnan(pctr := np.concatenate(self._parts))
        if not known.any():
            raise Invalid(f"{self._name} is empty in every row; {_NEEDED}")
        if (certain := np.isin(pctr := pctr[known], (0, 1))).all():
            raise Invalid(f"{self._name} holds only 0 and 1; {_NEEDED}")
        if certain.any():
            note(
                f"{self._name} is exactly 0 or 1 in {certain.sum():,} rows, which are moved by {_CERTAIN:g}."
            )
        if not known.all():
            note(f"{self._name} is empty in {(~known).sum():,} rows, which the comparison leaves out.")
        if self._seen_rows:
            note(
                f"{self._seen_rows:,} rows are no newer than the model's training log. "
                "If it was trained on them, the comparison flatters it."
            )
        pctr = np.where(certain, pctr.clip(_CERTAIN, 1 - _CERTAIN), pctr)
        return compare_with_baseline(sample.where(known), pctr, self._name)
