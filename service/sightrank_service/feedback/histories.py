"""Adds clicks to the `ads` histories of users who have a profile: once each, and in order of time."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from sightrank.features.types import AdHistory
from sightrank.storage.encodings import content_hash
from sightrank.storage.users import StoredProfile, Users
from sightrank_service.feedback.request_ids import request_time

_REMEMBERED_CLICKS = 100
_KEY_DIGITS = 12
_ID_SLACK_SECONDS = 2


class Click(NamedTuple):
    time: float
    user_hash: str
    request_id: str
    ad_id: str


def extend_histories(users: Users, clicks: Iterable[Click], histories: Mapping[str, int]) -> bool:
    """`histories` gives each one's greatest length. Returns whether any profile was there to change."""
    by_user: dict[str, list[Click]] = {}
    for click in sorted(clicks, key=attrgetter("time")):
        by_user.setdefault(click.user_hash, []).append(click)

    def extend(user_hash: str, profile: StoredProfile) -> None:
        known = {key for key, _ in profile.clicks}
        for click in by_user[user_hash]:
            key = content_hash(f"{click.request_id} {click.ad_id}")[:_KEY_DIGITS]
            # A request's ID gives its time only to the second or two.
            is_erased = (request_time(click.request_id) or click.time) + _ID_SLACK_SECONDS < profile.erased
            if key not in known and not is_erased:
                known.add(key)
                _add(profile, key, click, histories)

    return bool(by_user and histories) and users.edit(by_user, extend)


def _add(profile: StoredProfile, key: str, click: Click, histories: Mapping[str, int]) -> None:
    """The profile remembers the click, by which it knows a repeat, and where an older click belongs."""
    later = sum(time > click.time for _, time in profile.clicks[len(profile.clicks) - profile.placed :])
    for name, length in histories.items():
        history = (
            stored if isinstance(stored := AdHistory.parse_stored(profile.features.get(name)), list) else []
        )
        history.insert(max(len(history) - later, 0), click.ad_id)
        profile.features[name] = history[-length:]
    profile.clicks = [*profile.clicks, (key, click.time)][-max(_REMEMBERED_CLICKS, *histories.values()) :]
    profile.placed = min(profile.placed + 1, len(profile.clicks))
