"""Asks a corrected model what it would have predicted for the impressions that another model served.

So the live model and a canary learn from each other's traffic, and a promotion loses no evidence.
"""

from collections.abc import Callable, Collection, Mapping

import pyarrow as pa
import structlog

from sightrank.arrays import Array
from sightrank.errors import Unavailable
from sightrank_service.feedback.events import Reported
from sightrank_service.feedback.impression_rows import row_of, table_of
from sightrank_service.feedback.served import Key, Served

log = structlog.get_logger()


class SecondOpinions:
    def __init__(self, predict: Callable[[str, pa.RecordBatch], Array]) -> None:
        """`predict` gives a model's pCTRs for joined rows."""
        self._predict = predict
        self._failed: set[str] = set()

    def of(self, served: Mapping[Key, Served], models: Collection[str]) -> dict[Key, dict[str, float]]:
        """A model that does not load gives no opinion, so that joining goes on."""
        opinions: dict[Key, dict[str, float]] = {}
        for model in set(models) - self._failed:
            if not (keys := [key for key, each in served.items() if each.model != model]):
                continue
            rows = table_of([row_of(key, 0, Reported(), served[key]) for key in keys])
            try:
                rates = self._predict(model, rows.to_batches()[0]).tolist()
            except Unavailable:
                raise
            except Exception as error:
                log.error("a model cannot score other models' impressions", model=model, reason=str(error))
                self._failed.add(model)
                continue
            for key, pctr in zip(keys, rates, strict=True):
                opinions.setdefault(key, {})[model] = pctr
        return opinions
