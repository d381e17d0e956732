"""Takes in impressions and clicks: checks them, and puts them in the inbox for a joiner."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from sightrank import api
from sightrank.clock import epoch_seconds
from sightrank.errors import Invalid, TooLarge
from sightrank.features.vocabulary import token
from sightrank.hashing import key_of
from sightrank.limits import MAX_EVENTS
from sightrank.storage.encodings import content_hash
from sightrank.storage.inbox import Batch, State
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.histories import Click, extend_histories
from sightrank_service.feedback.request_ids import request_time

N = TypeVar("N", int, float)

CLOCK_SLACK_SECONDS = 300
"""How far a caller's clock may be from ours. It is less than any time zone's offset."""


class Reported(msgspec.Struct, array_like=True, gc=False):
    """What has been reported of one ad on one request. Events that 0.1.0 stored were `received` at 0."""

    shown: float | None = None
    clicked: float | None = None
    position: int | None = None
    impression_charge: float | None = None
    click_charge: float | None = None
    shown_received: float | None = None
    click_received: float | None = None
    user_ad: int | None = None
    """The `user_ad_key`, if an event named its user."""

    def merged(self, other: "Reported") -> "Reported":
        """Takes the least of each value, so that order and repeats do not matter."""
        return Reported(*map(_least, _values(self), _values(other)))

    @property
    def received(self) -> float:
        """When the first of its events arrived."""
        return _least(self.shown_received, self.click_received) or 0.0

    @property
    def charge(self) -> float:
        return (self.impression_charge or 0.0) + (self.click_charge or 0.0)

    def time(self, scored: float) -> float:
        """When the ad was shown. If only a click was reported, its request's time stands in."""
        return min(scored, self.clicked or scored) if self.shown is None else self.shown

    def is_click(self, scored: float, window_seconds: float) -> bool:
        return self.clicked is not None and self.clicked - self.time(scored) <= window_seconds


class Event(msgspec.Struct, array_like=True, gc=False):
    """`lacks_user` marks a click that is to extend a history, once its record has said whose it is."""

    request_id: str
    ad_id: str
    reported: Reported
    lacks_user: bool = False
    is_retry: bool = False
    waits: int = 0


class Intake(NamedTuple):
    changed_profiles: bool
    times_replaced: int


_values = msgspec.structs.astuple
decode_events = msgspec.msgpack.Decoder(list[Event]).decode


def _least(one: N | None, other: N | None) -> N | None:
    return one if other is None or (one is not None and one <= other) else other


def user_ad_key(salt: str, user_hash: str, ad_id: str) -> int:
    """Tells one user's impressions of one ad from others', and says nothing else of the user."""
    return key_of(f"{salt}{user_hash}{ad_id}")


def batch_of(events: Sequence[Event], state: State = "new", due: float = 0.0) -> Batch:
    received = min((event.reported.received for event in events), default=0.0) or time.time()
    return Batch(received, len(events), msgspec.msgpack.encode(events), state, due)


def released_batch(rows: Iterable[Any]) -> Batch:
    """Converts the rows in which 0.1.0 stored events. Its clicks have extended their histories already."""

    def converted(row: Any) -> Event:
        times = (row.shown, row.clicked)
        shown, clicked = (
            None if each is None else min(each, row.received + CLOCK_SLACK_SECONDS) for each in times
        )
        reported = Reported(shown, clicked, row.position, row.impression_charge, row.click_charge, 0.0, 0.0)
        return Event(row.request_id, row.ad_id, reported)

    return batch_of([*map(converted, rows)])


def store_events(workspace: Workspace, sent: Sequence[api.Event], histories: Mapping[str, int]) -> Intake:
    """Stores a batch, whole or not at all. The clicks that name their user extend the `histories` at once."""
    if len(sent) > MAX_EVENTS:
        raise TooLarge(f"a batch may have at most {MAX_EVENTS} events", "events")
    now, events, clicks, replaced = time.time(), [], [], 0
    for index, event in enumerate(sent):
        request_id, ad_id, moment = event.request_id, str(event.ad_id), now
        if "\0" in request_id or "\0" in ad_id or not ad_id.strip():
            raise Invalid("an ID may not be blank, or hold a NUL character", f"events[{index}]")
        if event.time is not None and not _can_be_right(
            moment := _seconds(event.time, index), request_id, now
        ):
            moment, replaced = now, replaced + 1
        user_hash = content_hash(user_id) if (user_id := token(event.user_id)) else ""
        user_ad = user_ad_key(workspace.users.salt, user_hash, ad_id) if user_hash else None
        if event.type == "impression":
            reported = Reported(moment, None, event.position, event.charge, None, now, None, user_ad)
            events.append(Event(request_id, ad_id, reported))
            continue
        reported = Reported(None, moment, event.position, None, event.charge, None, now, user_ad)
        events.append(Event(request_id, ad_id, reported, lacks_user=bool(histories) and not user_hash))
        if histories and user_hash:
            clicks.append(Click(moment, user_hash, request_id, ad_id))
    if events:
        workspace.inbox.add(batch_of(events))
    return Intake(extend_histories(workspace.users, clicks, histories), replaced)


def _seconds(moment: float | str, index: int) -> float:
    try:
        return epoch_seconds(moment)
    except ValueError:
        raise Invalid(
            f"events[{index}].time is neither ISO 8601 nor a number", f"events[{index}].time"
        ) from None


def _can_be_right(moment: float, request_id: str, now: float) -> bool:
    """An event happens after its request is scored, and before it arrives."""
    return (request_time(request_id) or now) - CLOCK_SLACK_SECONDS <= moment <= now + CLOCK_SLACK_SECONDS
