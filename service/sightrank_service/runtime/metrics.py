"""Prometheus metrics that cost a fraction of a microsecond, and add up across workers.

Each worker counts in plain lists, and leaves a snapshot in a shared folder twice a second; a scrape sums
them. prometheus-client's own multiprocess mode takes a lock and writes a file for each observation,
and drops the gauges of labels that have gone, such as a retired model.
"""

import os
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import Literal

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

Labels = tuple[str, ...]
Snapshot = dict[str, list[tuple[Labels, list[float]]]]

_DEAD_AFTER_SECONDS = 5


class Counter:
    def __init__(self, name: str, help: str, labels: Labels = ()) -> None:
        self.name, self.help, self.labels = f"sightrank_{name}", help, labels
        self.series: dict[Labels, list[float]] = defaultdict(self._zeros)
        if not labels:
            self.series[()] = self._zeros()

    def _zeros(self) -> list[float]:
        return [0.0]

    def add(self, amount: float, *labels: str) -> None:
        self.series[labels][0] += amount

    def snapshot(self) -> list[tuple[Labels, list[float]]]:
        return list(self.series.items())

    def family(self, series: Mapping[Labels, list[list[float]]]) -> Metric:
        family = CounterMetricFamily(self.name, self.help, labels=self.labels)
        for labels, workers in series.items():
            family.add_metric(labels, sum(value for (value,) in workers))
        return family


class Histogram(Counter):
    def __init__(self, name: str, help: str, bounds: Sequence[float], labels: Labels = ()) -> None:
        self._bounds = bounds
        super().__init__(name, help, labels)

    def _zeros(self) -> list[float]:
        """A count for each bucket and for infinity, and then the sum."""
        return [0.0] * (len(self._bounds) + 2)

    def add(self, amount: float, *labels: str) -> None:
        cells = self.series[labels]
        cells[bisect_left(self._bounds, amount)] += 1
        cells[-1] += amount

    def family(self, series: Mapping[Labels, list[list[float]]]) -> Metric:
        family = HistogramMetricFamily(self.name, self.help, labels=self.labels)
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, workers in series.items():
            *counts, total = map(sum, zip(*workers, strict=True))
            family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return family


class Gauge(Counter):
    """Read when a snapshot is taken. Workers' values are summed, or the largest is kept."""

    def __init__(
        self,
        name: str,
        help: str,
        read: Callable[[], Mapping[Labels, float]],
        labels: Labels = (),
        across_workers: Literal["sum", "max"] = "max",
    ) -> None:
        super().__init__(name, help, labels)
        self._read = read
        self._summed = across_workers == "sum"

    def snapshot(self) -> list[tuple[Labels, list[float]]]:
        return [(labels, [float(value)]) for labels, value in self._read().items()]

    def family(self, series: Mapping[Labels, list[list[float]]]) -> Metric:
        family = GaugeMetricFamily(self.name, self.help, labels=self.labels)
        for labels, workers in series.items():
            values = [value for (value,) in workers]
            family.add_metric(labels, sum(values) if self._summed else max(values))
        return family


class Registry:
    def __init__(self, metrics: Sequence[Counter], folder: Path | None) -> None:
        self._metrics = metrics
        self._folder = folder
        self._sharing = Lock()

    def _snapshot(self) -> Snapshot:
        return {metric.name: metric.snapshot() for metric in self._metrics}

    def share(self) -> None:
        if self._folder:
            scratch = self._folder / f"{os.getpid()}.partial"
            with self._sharing:
                scratch.write_bytes(msgspec.msgpack.encode(self._snapshot()))
                scratch.replace(scratch.with_suffix(".worker"))

    def _snapshots(self) -> Iterator[tuple[Snapshot, bool]]:
        """With several workers even this one's is read from its file, so no counter ever seems to fall."""
        if self._folder is None:
            yield self._snapshot(), True
            return
        with suppress(OSError):  # on a full disk, the last snapshots are better than none
            self.share()
        for path in self._folder.glob("*.worker"):
            alive = time.time() - path.stat().st_mtime < _DEAD_AFTER_SECONDS
            yield msgspec.msgpack.decode(path.read_bytes(), type=Snapshot), alive

    def collect(self) -> Iterator[Metric]:
        snapshots = list(self._snapshots())
        for metric in self._metrics:
            series = defaultdict(list)
            for snapshot, alive in snapshots:
                for labels, cells in snapshot[metric.name] if alive or not isinstance(metric, Gauge) else ():
                    series[labels].append(cells)
            yield metric.family(series)

    def render(self) -> bytes:
        return generate_latest(self)
