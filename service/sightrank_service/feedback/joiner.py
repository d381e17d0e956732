"""The joiner: takes events from the inbox, and joins each impression to the record of its request.

All that a batch changes is committed at once, under one lock. Joining an event again changes nothing. So any
number of joiners may run, and any may die at any moment.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from sightrank.clock import DAY, HOUR
from sightrank.registry.declarations import Declarations
from sightrank.registry.model_card import model_cards
from sightrank.storage.encodings import content_hash
from sightrank.storage.inbox import Batch, State
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.correction.second_opinions import SecondOpinions
from sightrank_service.feedback.correction.tally import Tally
from sightrank_service.feedback.events import Event, Reported, batch_of, decode_events, released_batch
from sightrank_service.feedback.gains import gains_of, outcomes_of
from sightrank_service.feedback.histories import Click, extend_histories
from sightrank_service.feedback.impression_rows import Row, packed, row_of
from sightrank_service.feedback.open_requests import Change, OpenRequest, Slot, decode_request, encode_request
from sightrank_service.feedback.request_ids import HOUR_DIGITS, hour_at, request_time, stamp
from sightrank_service.feedback.served import Found, Key, Served, ServedAds
from sightrank_service.feedback.trained_models import TrainedModels

Requests = dict[str, dict[str, Event]]
"""Events by request and ad."""

_BATCH_EVENTS, _BATCHES_IN_A_ROW = 5_000, 6
_RECORD_WAIT_SECONDS, _RETRY_SECONDS = 10, 0.15
"""A scorer writes its records twice a second, so one that has not come in ten counts as lost."""
_LATE_RECORD_SECONDS = HOUR
_LEAST_WAITS, _DRAIN_RETRIES = 8, 12
_CLOSED_BITS_SECONDS = 2 * DAY


class _Claimed(NamedTuple):
    """Some batches of the inbox, with all that could be read for them before taking the lock."""

    ids: Collection[str]
    requests: Requests
    strays: list[Event]
    found: Found
    opinions: Mapping[Key, dict[str, float]]


@dataclass
class _Result:
    """What one batch comes to."""

    number: int
    rows: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    """By hour."""
    requests: dict[str, bytes] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    waiting: list[Event] = field(default_factory=list)
    lost: list[Event] = field(default_factory=list)
    joined: int = 0
    unrecorded: int = 0

    def add_row(self, key: Key, reported: Reported, served: Served | None) -> None:
        self.rows[key[0][:HOUR_DIGITS]].append(row_of(key, self.number, reported, served))

    def retries(self, now: float) -> list[Batch]:
        """A lost record is looked for ever less often, since its scorer may only be cut off for a time."""
        batches = [batch_of(self.waiting, "waiting", now + _RETRY_SECONDS)] if self.waiting else []
        if lost := [
            replace(event, is_retry=True)
            for event in self.lost
            if now - event.reported.received < _LATE_RECORD_SECONDS
        ]:
            batch = batch_of(lost, "lost")
            batches.append(batch._replace(due=now + max(2 * (now - batch.received), _RECORD_WAIT_SECONDS)))
        return batches


class Joiner:
    def __init__(self, workspace: Workspace, opinions: SecondOpinions) -> None:
        self._workspace, self._opinions = workspace, opinions
        self._joins, self._inbox = workspace.joins, workspace.inbox
        self._window = workspace.settings.click_window_seconds
        self._models = TrainedModels(workspace)
        self._served, self._tally = ServedAds(workspace, self._models), Tally(workspace, self._models)

    def join_next(self) -> bool:
        """Joins the oldest events that no other joiner is busy with. Returns whether there were any."""
        if not (batches := self._inbox.claim(_BATCH_EVENTS)):
            return self._inbox.adopt_released(released_batch)
        claimed = self._read(batches)
        with ThreadPoolExecutor(1) as reader:
            for _ in range(_BATCHES_IN_A_ROW - 1):
                if not (batches := self._inbox.claim(_BATCH_EVENTS)):
                    break
                with self._joining(claimed, _RECORD_WAIT_SECONDS):
                    following = reader.submit(self._read, batches)
                claimed = following.result()
        self._join(claimed, _RECORD_WAIT_SECONDS)
        return True

    def drain(self) -> None:
        """Joins every event that has arrived so far, whoever has claimed it."""
        while self._inbox.adopt_released(released_batch):
            pass
        started, states = time.time(), list[State](["new", "waiting", "lost"])
        for retries_left in range(_DRAIN_RETRIES, -1, -1):
            for ids in self._inbox.backlog(started, states, _BATCH_EVENTS):
                self._join(self._read(self._inbox.read(ids)), _RECORD_WAIT_SECONDS if retries_left else -DAY)
            states = ["waiting"]
            if not self._inbox.backlog(started, states, _BATCH_EVENTS):
                return
            time.sleep(_RETRY_SECONDS)

    def close_requests(self) -> bool:
        """Forgets some requests that have had no event for a whole window. Returns whether more wait."""
        over = self._inbox.joined_until() - self._window
        return self._joins.close(stamp(over), over, _BATCH_EVENTS) == _BATCH_EVENTS

    def tidy(self) -> None:
        """Forgets the closed requests' bits and the users' clicks, once they are old."""
        now = self._inbox.joined_until()
        self._joins.close_all_before(stamp(now - max(_CLOSED_BITS_SECONDS, self._window)))
        self._workspace.evidence.forget_user_clicks(before=now - DAY)

    def _read(self, batches: Mapping[str, bytes]) -> _Claimed:
        """Does the slow reading, without the lock. A click whose impression is joined needs no record."""
        requests, strays = _by_request(batches)
        events = chain.from_iterable(map(dict.values, requests.values()))
        clicks = [event for event in events if event.reported.clicked is not None]
        with self._workspace.database.connect() as connection:
            clicked = self._open_requests(connection, {click.request_id for click in clicks})
            models = self._workspace.evidence.models(connection)
        found = self._served.find(_not_yet_served(requests, clicked))
        self._extend_histories([click for click in clicks if click.lacks_user], clicked, found)
        return _Claimed(batches.keys(), requests, strays, found, self._opinions.of(found.served, models))

    def _join(self, claimed: _Claimed, record_wait_seconds: float) -> None:
        with self._joining(claimed, record_wait_seconds):
            pass

    @contextmanager
    def _joining(self, claimed: _Claimed, record_wait_seconds: float) -> Iterator[None]:
        """Yields before it commits. That mostly waits for the database, so other work can fill the time."""
        with self._joins.locked() as (connection, number):
            is_ours = self._inbox.remove(connection, claimed.ids)  # or else another joiner was quicker
            result = self._merged(connection, number, claimed, record_wait_seconds) if is_ours else None
            yield
            if result:
                self._commit(connection, result)

    def _merged(
        self, connection: sa.Connection, number: int, claimed: _Claimed, wait_seconds: float
    ) -> _Result:
        known = self._open_requests(connection, claimed.requests)
        closed = self._joins.closed_among(connection, claimed.requests.keys() - known.keys())
        now, result = time.time(), _Result(number, unrecorded=len(claimed.strays))
        for event in claimed.strays:
            row = row_of((event.request_id, event.ad_id), number, event.reported, None)
            result.rows[hour_at(event.reported.received or now)].append(row)
        for request_id, events in claimed.requests.items():
            is_awaited = request_id in claimed.found.unwritten and request_id not in known
            if request_id in closed:
                _add_late(events.values(), claimed.found, result)
            elif is_awaited and _is_young(request_id, events.values(), now - wait_seconds):
                result.waiting += (replace(event, waits=event.waits + 1) for event in events.values())
            else:
                _merge(request_id, known.get(request_id) or OpenRequest({}), claimed, result)
        return result

    def _open_requests(self, connection: sa.Connection, ids: Collection[str]) -> dict[str, OpenRequest]:
        states = self._joins.open_requests(connection, ids)
        return {request_id: decode_request(state) for request_id, state in states.items()}

    def _extend_histories(self, events: list[Event], known: Mapping[str, OpenRequest], found: Found) -> None:
        clicks = []
        for event in events:
            request = known.get(event.request_id)
            served = found.served.get((event.request_id, event.ad_id))
            user_id = served and served.user_id
            if user_hash := content_hash(user_id) if user_id else request and request.user_hash:
                clicks.append(Click(event.reported.clicked or 0, user_hash, event.request_id, event.ad_id))
        if clicks:
            declared = Declarations(model_cards(self._workspace), self._workspace.deployments.current().live)
            extend_histories(self._workspace.users, clicks, declared.histories)

    def _commit(self, connection: sa.Connection, result: _Result) -> None:
        workspace, changes, now = self._workspace, result.changes, time.time()
        self._inbox.put(connection, result.retries(now))
        staged = {hour: packed(rows) for hour, rows in result.rows.items()}
        workspace.impressions.stage(connection, result.number, staged)
        self._joins.keep_open(connection, result.requests, now)
        self._joins.count(connection, joined=result.joined, unrecorded=result.unrecorded)
        if changes:
            gains = gains_of(changes, self._models, self._window)
            workspace.outcomes.add(connection, outcomes_of(changes, gains))
            ad_ids = [change.ad_id for change in changes]
            workspace.ad_counts.add(connection, ad_ids, gains.impressions, gains.clicks)
            self._tally.commit(connection, result.number, changes, gains)


def _by_request(batches: Mapping[str, bytes]) -> tuple[Requests, list[Event]]:
    """Merges the events of each impression. Also returns the strays, whose request ID no scorer gave."""
    requests: Requests = {}
    for event in (event for content in batches.values() for event in decode_events(content)):
        if (events := requests.get(event.request_id)) is None:
            requests[event.request_id] = {event.ad_id: event}
        elif (first := events.setdefault(event.ad_id, event)) is not event:
            first.reported = first.reported.merged(event.reported)
            first.lacks_user |= event.lacks_user
    latest = time.time() + DAY
    made_up = [request_id for request_id in requests if not 0 < (request_time(request_id) or 0) < latest]
    return requests, [event for request_id in made_up for event in requests.pop(request_id).values()]


def _not_yet_served(requests: Requests, known: Mapping[str, OpenRequest]) -> dict[str, Collection[str]]:
    wanted: dict[str, Collection[str]] = {}
    for request_id, events in requests.items():
        if (request := known.get(request_id)) is None:
            wanted[request_id] = events
        elif ads := [
            ad_id for ad_id in events if not (ad_id in request.slots and request.slots[ad_id].rated)
        ]:
            wanted[request_id] = ads
    return wanted


def _is_young(request_id: str, events: Collection[Event], since: float) -> bool:
    """Whether the record may still be on its way.

    Events' arrival counts too, since an ID can be made up. A clock can jump, so they always wait a few turns.
    """
    if any(event.reported.received and event.waits < _LEAST_WAITS for event in events):
        return True
    return request_id > stamp(since) and not any(0 < event.reported.received < since for event in events)


def _merge(request_id: str, request: OpenRequest, claimed: _Claimed, result: _Result) -> None:
    """Adds the events of an open or new request to the result. A repeat adds nothing."""
    found, has_changed = claimed.found, False
    for event in claimed.requests[request_id].values():
        key, slot = (request_id, event.ad_id), request.slots.get(event.ad_id)
        counted = slot.reported if slot and slot.rated else None
        merged = slot.reported.merged(event.reported) if slot else event.reported
        served = None if counted else found.served.get(key)
        if not counted and request_id in found.unwritten:
            result.lost.append(event)
        if slot and merged == slot.reported and not served:
            continue
        result.add_row(key, merged, served)
        result.joined += served is not None
        result.unrecorded += not (slot or served)
        has_changed, slot = True, request.slots.setdefault(event.ad_id, Slot(merged))
        slot.reported = merged
        if rated := request.rate(slot, served, claimed.opinions.get(key)) if served else slot.rated:
            result.changes.append(Change(request, event.ad_id, rated, counted, merged))
    if has_changed:
        result.requests[request_id] = encode_request(request)


def _add_late(events: Collection[Event], found: Found, result: _Result) -> None:
    """Adds events on a closed request. They may be repeats, so they get rows and no live figures."""
    for event in events:
        key, reported = (event.request_id, event.ad_id), event.reported
        served = found.served.get(key)
        if served or not event.is_retry:
            result.add_row(key, reported, served)
        # A late click needs no record: its impression has been joined.
        if not served and reported.shown_received:
            result.unrecorded += not event.is_retry
            result.lost += [event] * (event.request_id in found.unwritten)
