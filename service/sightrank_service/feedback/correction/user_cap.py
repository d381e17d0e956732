"""Caps what one user adds to one ad's evidence in a day."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from sightrank.storage.evidence import UserClicks
from sightrank_service.feedback.events import user_ad_key
from sightrank_service.feedback.gains import Gains
from sightrank_service.feedback.open_requests import Change

USER_CAP = 3
_FOLLOWED_PER_EXPECTED_CLICK = 2
"""Following every user on every ad would cost too much. One who keeps seeing an ad is soon drawn."""


def pairs_of(changes: Sequence[Change], salt: str) -> dict[int, list[int]]:
    """The places of each user's changes on each ad. The request names the user, or else an event does."""
    pairs = defaultdict(list)
    for place, change in enumerate(changes):
        user_hash = change.request.user_hash
        if pair := user_ad_key(salt, user_hash, change.ad_id) if user_hash else change.after.user_ad:
            pairs[pair].append(place)
    return pairs


def capped(
    changes: Sequence[Change], gains: Gains, pairs: Mapping[int, list[int]], users: Mapping[int, UserClicks]
) -> tuple[Gains, dict[int, UserClicks]]:
    """Counts a user's first few clicks on an ad, against as many as would be expected under that same cap.

    Also returns the totals of the pairs that are followed: those that click, repeat, or are drawn.
    """
    clicks, expected, followed = gains.clicks.tolist(), gains.expected.tolist(), {}
    nothing = UserClicks(0, 0, time.time())
    for pair, places in pairs.items():
        is_ordinary = len(places) == 1 and not clicks[places[0]] and pair not in users
        if is_ordinary and random.random() > _FOLLOWED_PER_EXPECTED_CLICK * expected[places[0]]:
            continue
        user_clicks, user_expected, since = users.get(pair, nothing)
        for place in places:
            # An impression that had no user until now was counted in full. It is recounted under the cap.
            change = changes[place]
            had_no_user = change.before and not (change.request.user_hash or change.before.user_ad)
            uncapped = float(gains.expected_before[place]) if had_no_user else 0.0
            counted_clicks, counted_expected = min(user_clicks, USER_CAP), _capped_mean(user_expected)
            user_clicks, user_expected = (
                user_clicks + clicks[place],
                user_expected + expected[place] + uncapped,
            )
            clicks[place] = min(user_clicks, USER_CAP) - counted_clicks
            expected[place] = _capped_mean(user_expected) - counted_expected - uncapped
        followed[pair] = UserClicks(user_clicks, user_expected, since)
    return gains._replace(clicks=np.array(clicks), expected=np.array(expected)), followed


def _capped_mean(mean: float) -> float:
    """The mean of a Poisson count that is cut off at the cap."""
    return USER_CAP - math.exp(-mean) * sum(
        (USER_CAP - k) * mean**k / math.factorial(k) for k in range(USER_CAP)
    )
