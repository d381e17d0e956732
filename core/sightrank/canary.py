"""What `models report` says of a canary. The types are here so that a client has them too."""

from typing import Literal

import msgspec

from sightrank.estimate import Estimate

CanaryVerdict = Literal["better", "worse", "same", "undecided", "uneven_split"]


class Arm(msgspec.Struct, frozen=True):
    """One side of the test. `fill_rate` is the share of its requests that showed an ad.

    `users` are those who saw one. Each anonymous request is a user.
    """

    model: str
    share: float
    users: int
    requests: int
    fill_rate: float
    impressions: int
    clicks: int
    revenue: float
    ctr: Estimate | None
    revenue_per_request: Estimate | None


class Split(msgspec.Struct, frozen=True):
    """The canary's share of the requests, and whether that is within chance of its due."""

    expected: float
    requests: float | None
    is_even: bool


class CanaryReport(msgspec.Struct, frozen=True):
    """The canary against the live model. A change is a share of the live model's figure.

    The verdict goes by `measure`. `more_requests` is about how many more an undecided test needs.
    """

    verdict: CanaryVerdict
    summary: str
    notes: list[str]
    measure: Literal["revenue_per_request", "ctr"]
    since: float | None
    live: Arm
    canary: Arm
    split: Split
    ctr_change: Estimate | None
    revenue_per_request_change: Estimate | None
    more_requests: int | None
