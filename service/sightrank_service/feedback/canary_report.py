"""Says whether the canary is winning, from the joined rows since it got its present share."""

import math
import time

import numpy as np

from sightrank.arrays import Array
from sightrank.canary import Arm, CanaryReport, CanaryVerdict, Split
from sightrank.clock import DAY, HOUR
from sightrank.errors import Conflict
from sightrank.estimate import Estimate
from sightrank.storage.deployments import Deployment
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.canary.sequential import MIN_USERS, Arms, Comparison, growth_to_resolve
from sightrank_service.feedback.canary.traffic import Span, Traffic, read_traffic

_LEAST_CHANGE = 0.01
"""A smaller change is not worth waiting for."""
_HEAVY_QUANTILE, _HEAVY_FACTOR = 0.99, 10
_PERCENT = "+.1%"


def canary_report(workspace: Workspace) -> CanaryReport:
    """It covers the events that have been joined. Without a canary it raises `Conflict`."""
    if not (deployment := workspace.deployments.current()).canary:
        raise Conflict("no canary is running; start one with `sightrank models promote ID --share 0.05`")
    traffic, span = read_traffic(workspace, deployment.canary, workspace.deployments.canary_since())
    report = judge(deployment, traffic, span)
    if span and span.last > time.time() - workspace.settings.click_window_seconds:
        report.notes.append("Clicks on the latest requests may still come, in both arms alike.")
    return report


def judge(deployment: Deployment, traffic: Traffic, span: Span | None) -> CanaryReport:
    """The verdict goes by revenue per request or, if no event has had a charge, by CTR."""
    arms, weight = Arms(traffic.is_canary, traffic.users, deployment.canary_share), _weights(traffic)
    requests, clicks, charge = weight * traffic.requests, weight * traffic.clicks, weight * traffic.charge
    ctr = arms.ratio(clicks, weight * traffic.impressions, clicks)
    revenue = arms.ratio(charge, requests, charged := weight * traffic.charged_requests)
    total, has_revenue = arms.total(charge, charged).change, bool(charge.any())
    split = _split(arms, requests)

    def arm(side: int, model: str | None, share: float) -> Arm:
        counts = (1, traffic.requests, traffic.impressions, traffic.clicks)
        users, requests, shown, clicks = (round(arms.sums(each)[side]) for each in counts)
        rates = (ctr.live, ctr.canary)[side], (revenue.live, revenue.canary)[side] if has_revenue else None
        return Arm(
            str(model), share, users, requests, shown, clicks, float(arms.sums(traffic.charge)[side]), *rates
        )

    live, canary = arm(0, deployment.live, 1 - arms.share), arm(1, deployment.canary, arms.share)
    name, deciding = ("revenue per request", revenue) if has_revenue else ("CTR", ctr)
    verdict, more_requests = _verdict(deciding.change, split), None
    if verdict == "uneven_split":
        summary = _uneven(split, total)
    elif verdict == "undecided":
        summary, more_requests = _undecided(name, deciding, live.requests + canary.requests, span)
    else:
        assert deciding.change
        judged = "no different to speak of" if verdict == "same" else verdict
        summary = f"The canary is {judged}: its {name} differs by {deciding.change.written(_PERCENT)}."
    return CanaryReport(
        verdict=verdict,
        summary=summary,
        notes=_notes(traffic, weight, split, has_revenue),
        measure="revenue_per_request" if has_revenue else "ctr",
        since=span.first if span else None,
        live=live,
        canary=canary,
        split=split,
        ctr_change=ctr.change,
        revenue_per_request_change=revenue.change,
        total_revenue_change=total,
        more_requests=more_requests,
    )


def _weights(traffic: Traffic) -> Array:
    """Scales down users with far more requests than others, so that one robot cannot drown the test.

    The limit comes from both arms together, so it favours neither.
    """
    if not (named := ~traffic.is_anonymous).any():
        return np.ones(len(traffic.users))
    sizes, users = traffic.requests[named], traffic.users[named]
    limit = _HEAVY_FACTOR * np.quantile(sizes, _HEAVY_QUANTILE, weights=users, method="inverted_cdf")
    weights: Array = np.minimum(limit / traffic.requests, 1)
    return weights


def _split(arms: Arms, requests: Array) -> Split:
    sizes = np.ones(len(requests)), requests
    users, of_requests = (
        float(arms.sums(each)[1] / (arms.users @ each)) if len(each) else None for each in sizes
    )
    return Split(arms.share, users, of_requests, all(map(arms.has_its_share, sizes)))


def _verdict(change: Estimate | None, split: Split) -> CanaryVerdict:
    if not split.is_even:
        return "uneven_split"
    if change is None or change.high is None:
        return "undecided"
    if change.excludes(0):
        return "better" if change.value > 0 else "worse"
    return "same" if change.high - change.value <= _LEAST_CHANGE else "undecided"


def _shares(split: Split) -> str:
    return f"{split.users:.1%} of users and {split.requests:.1%} of requests"


def _uneven(split: Split, total: Estimate | None) -> str:
    summary = (
        f"No verdict: the canary should have {split.expected:.1%} of the traffic, but has {_shares(split)}. "
        "Check that every scorer has loaded it, and that both models' impressions are reported."
    )
    if total:
        summary += (
            " If one model shows an ad less often, as under a floor, go by total revenue at equal shares, "
            f"which differs by {total.written(_PERCENT)}."
        )
    return summary


def _undecided(name: str, deciding: Comparison, requests: int, span: Span | None) -> tuple[str, int | None]:
    """The summary, and how many more requests would show the change seen so far to be real."""
    if span is None:
        return "Too early to tell: no impression of the canary has been reported at its present share.", None
    if (change := deciding.change) is None or change.high is None:
        return f"Too early to tell: each arm needs at least {MIN_USERS} users, and some clicks.", None
    target = max(abs(change.value), _LEAST_CHANGE)
    growth = growth_to_resolve(target, change.high - change.value, deciding.events)
    more = math.ceil(float(f"{max(requests * (growth - 1), 1):.2g}"))
    hours = math.ceil((span.last - span.first) * (growth - 1) / HOUR)
    wait = (
        f"{hours * HOUR / DAY:,.0f} days"
        if hours > 48
        else f"{hours} hours"
        if hours > 1
        else "an hour or less"
    )
    summary = (
        f"Too early to tell: the canary's {name} differs by {change.written(_PERCENT)}. "
        f"To confirm a change of {target:.1%} it needs about {more:,} more requests from further users: "
        f"{wait} at this pace."
    )
    return summary, more


def _notes(traffic: Traffic, weight: Array, split: Split, has_revenue: bool) -> list[str]:
    if split.users is None:
        return []
    notes = [f"The split is as it should be: the canary has {_shares(split)}."] if split.is_even else []
    if not has_revenue:
        notes.append("No event has had a charge, so the verdict goes by CTR.")
    if anonymous := traffic.users @ traffic.is_anonymous:
        notes.append(f"Requests without a user ID, each of which counts as a user: {anonymous:,.0f}.")
    if heavy := traffic.users @ (weight < 1):
        notes.append(f"Users with so many requests that the rates count only a part: {heavy:,.0f}.")
    return notes
