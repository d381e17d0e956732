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
    counted = workspace.deployments.counted_requests(deployment.canary_since)
    # Scorers take a while to load a canary, so the test begins when the first of them has.
    since = min((key.began for key in counted), default=time.time())
    scored = np.bincount([int(key.is_canary) for key in counted], [*counted.values()], 2)
    traffic, span = read_traffic(workspace, deployment.canary, since)
    report = judge(deployment, traffic, scored, span)
    if span and span.last > time.time() - workspace.settings.click_window_seconds:
        report.notes.append("Clicks on the latest requests may still come, in both arms alike.")
    return report


def judge(deployment: Deployment, traffic: Traffic, scored: Array, span: Span | None) -> CanaryReport:
    """The verdict goes by revenue per request or, if no event has had a charge, by CTR.

    `scored` has the live arm's requests and the canary's, with those that showed no ad.
    """
    arms, weight = Arms(traffic.is_canary, traffic.users, deployment.canary_share), _weights(traffic)
    requests, clicks, charge = weight * traffic.requests, weight * traffic.clicks, weight * traffic.charge
    ctr = arms.ratio(clicks, weight * traffic.impressions, clicks)
    filled = arms.sums(traffic.requests)
    scored = np.maximum(scored, filled)  # a killed scorer loses its last counts
    fill_rates, has_revenue = filled / np.maximum(scored, 1), bool(charge.any())
    revenue = arms.ratio(charge, requests, weight * traffic.charged_requests, fill_rates)
    split = _split(arms, requests / fill_rates[traffic.is_canary.astype(int)], scored)

    def arm(side: int, model: str | None, share: float) -> Arm:
        users, shown, clicks = (round(arms.sums(n)[side]) for n in (1, traffic.impressions, traffic.clicks))
        counts = users, round(scored[side]), float(fill_rates[side]), shown, clicks
        rates = (ctr.live, ctr.canary)[side], (revenue.live, revenue.canary)[side] if has_revenue else None
        return Arm(str(model), share, *counts, float(arms.sums(traffic.charge)[side]), *rates)

    live, canary = arm(0, deployment.live, 1 - arms.share), arm(1, deployment.canary, arms.share)
    name, deciding = ("revenue per request", revenue) if has_revenue else ("CTR", ctr)
    verdict, more_requests = _verdict(deciding.change, split), None
    if verdict == "uneven_split":
        summary = _uneven(split)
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


def _split(arms: Arms, requests: Array, scored: Array) -> Split:
    """`requests` are about how many each user was scored for. The check needs both arms to have some."""
    is_even = not arms.sums(1).all() or arms.has_its_share(requests)
    return Split(arms.share, float(scored[1] / scored.sum()) if scored.any() else None, is_even)


def _verdict(change: Estimate | None, split: Split) -> CanaryVerdict:
    if not split.is_even:
        return "uneven_split"
    if change is None or change.high is None:
        return "undecided"
    if change.excludes(0):
        return "better" if change.value > 0 else "worse"
    return "same" if change.high - change.value <= _LEAST_CHANGE else "undecided"


def _uneven(split: Split) -> str:
    shares = f"should have {split.expected:.1%} of the requests, but has {split.requests:.1%}"
    return f"No verdict: the canary {shares}. Check that every scorer has loaded it."


def _undecided(name: str, deciding: Comparison, requests: int, span: Span | None) -> tuple[str, int | None]:
    """The summary, and how many more requests would show the change seen so far to be real."""
    if span is None:
        return "Too early to tell: no impression has been reported at the canary's present share.", None
    if (change := deciding.change) is None or change.high is None:
        return f"Too early to tell: each arm needs at least {MIN_USERS} users, and some clicks.", None
    target = max(abs(change.value), _LEAST_CHANGE)
    growth = growth_to_resolve(target, change.high - change.value, deciding.events)
    more = math.ceil(float(f"{max(requests * (growth - 1), 1):.2g}"))
    hours = math.ceil((span.last - span.first) * (growth - 1) / HOUR)
    wait = f"{hours * HOUR / DAY:,.0f} days" if hours > 48 else f"{hours} hours" if hours > 1 else "an hour"
    summary = (
        f"Too early to tell: the canary's {name} differs by {change.written(_PERCENT)}. "
        f"To confirm a change of {target:.1%} it needs about {more:,} more requests from further users: "
        f"{wait} at this pace."
    )
    return summary, more


def _notes(traffic: Traffic, weight: Array, split: Split, has_revenue: bool) -> list[str]:
    if split.requests is None:
        return []
    notes = [f"The split is as it should be: the canary has {split.requests:.1%} of the requests."]
    notes = notes if split.is_even else []
    if not has_revenue:
        notes.append("No event has had a charge, so the verdict goes by CTR.")
    if anonymous := traffic.users @ traffic.is_anonymous:
        notes.append(f"Requests without a user ID, each of which counts as a user: {anonymous:,.0f}.")
    if heavy := traffic.users @ (weight < 1):
        notes.append(f"Users with so many requests that the rates count only a part: {heavy:,.0f}.")
    return notes
