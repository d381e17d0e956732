"""The service's counters and histograms. docs/operations.md explains them to SREs."""

from sightrank_service.runtime.metrics import Counter, Histogram

_SECONDS = (25e-6, 5e-5, 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_CANDIDATES = (1, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000)
_RATES = (1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)


class Instruments:
    def __init__(self) -> None:
        self.requests = Counter("requests", "Requests answered", ("route", "status"))
        self.latency = Histogram(
            "request_seconds", "From a request's headers to its answer", _SECONDS, ("route",)
        )
        self.stages = Histogram("stage_seconds", "One request's share of a stage", _SECONDS, ("stage",))
        self.candidates = Histogram("candidates", "Candidates in a scoring request", _CANDIDATES)
        self.unknown_ads = Counter("unknown_ads", "Candidates that were not in the catalogue")
        self.pctr = Histogram("pctr", "The pCTR of one ranked ad from each request", _RATES, ("model",))
        self.shed = Counter("shed_requests", "Requests refused because the worker was overloaded")
        self.encodings = Counter("encoding_lookups", "Where an upload's encodings came from", ("source",))
        self.profiles = Counter("profile_lookups", "Lookups of stored profiles", ("result",))
        self.events = Counter("events", "Events accepted", ("type",))
        self.unrecorded = Counter("unrecorded_requests", "Scored requests whose record could not be stored")

    def all(self) -> list[Counter]:
        return list(vars(self).values())
