"""The service's Prometheus metrics. docs/operations.md explains them to SREs."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

import prometheus_client as prometheus
from prometheus_client import multiprocess

Reading = float | Mapping[tuple[str, ...], float]

_SECONDS = (25e-6, 5e-5, 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_CANDIDATES = (1, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000)
_RATES = (1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)

prometheus.disable_created_metrics()


class ServiceMetrics:
    """A metric with labels is a cached function of them, since `labels()` costs more than an observation."""

    def __init__(self) -> None:
        self.shared_folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        self._registry = prometheus.CollectorRegistry()
        self._refreshers: list[Callable[[], None]] = []
        self._when_gone: dict[str, float] = {}
        counter = partial(prometheus.Counter, namespace="sightrank", registry=self._registry)
        histogram = partial(prometheus.Histogram, namespace="sightrank", registry=self._registry)

        self.requests = cache(counter("requests", "Requests answered", ["route", "status"]).labels)
        latency = histogram("request_seconds", "From headers to the answer", ["route"], buckets=_SECONDS)
        stages = histogram("stage_seconds", "One request's share of a stage", ["stage"], buckets=_SECONDS)
        pctr = histogram("pctr", "The pCTR of one ranked ad from each request", ["model"], buckets=_RATES)
        self.latency, self.stages, self.pctr = (cache(each.labels) for each in (latency, stages, pctr))
        self.candidates = histogram("candidates", "Candidates in a scoring request", buckets=_CANDIDATES)
        self.unknown_ads = counter("unknown_ads", "Candidates that were not in the catalogue")
        self.shed = counter("shed_requests", "Requests refused because the worker was overloaded")
        self.encodings = cache(counter("encoding_lookups", "Where encodings came from", ["source"]).labels)
        self.profiles = cache(counter("profile_lookups", "Lookups of stored profiles", ["result"]).labels)
        values = counter("feature_values", "Features' values in a sample of requests", ["feature", "state"])
        self.feature_values = cache(values.labels)
        self.events = cache(counter("events", "Events accepted", ["type"]).labels)
        self.times_replaced = counter("event_times_replaced", "Events whose time could not be right")
        self.unrecorded = counter("unrecorded_requests", "Scored requests whose record could not be stored")

    def gauge(
        self, name: str, help: str, read: Callable[[], Reading], *labels: str, summed: bool = False
    ) -> None:
        """Adds a gauge that `refresh` reads. Across workers it is the largest value, unless `summed`."""
        name, seen = f"sightrank_{name}", set[tuple[str, ...]]()
        mode: Literal["livesum", "livemax"] = "livesum" if summed else "livemax"
        gauge = prometheus.Gauge(name, help, labels, registry=self._registry, multiprocess_mode=mode)
        if labels:
            # Workers cannot remove a series, so one that has gone gets a value that `collect` hides.
            self._when_gone[name] = 0 if summed else -math.inf

        def refresh() -> None:
            if not isinstance(reading := read(), Mapping):
                gauge.set(reading)
                return
            seen.update(reading)
            for series in list(seen):
                gauge.labels(*series).set(reading.get(series, self._when_gone[name]))

        self._refreshers.append(refresh)

    def refresh(self) -> None:
        for refresh in self._refreshers:
            refresh()

    def collect(self) -> Iterator[prometheus.Metric]:
        self.refresh()
        families = self._registry.collect()
        if self.shared_folder:
            _forget_dead_workers(Path(self.shared_folder))
            families = multiprocess.MultiProcessCollector(None).collect()
        for family in families:
            family.samples = [s for s in family.samples if s.value != self._when_gone.get(family.name)]
            yield family

    def render(self) -> bytes:
        return prometheus.generate_latest(self)


def _forget_dead_workers(folder: Path) -> None:
    """uvicorn replaces a dead worker without telling anyone, and its gauges would count for ever."""
    for path in folder.glob("gauge_livesum_*.db"):
        try:
            os.kill(pid := int(path.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            with suppress(FileNotFoundError):  # another worker was quicker
                multiprocess.mark_process_dead(pid)
