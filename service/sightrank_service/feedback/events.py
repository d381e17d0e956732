"""Takes in impressions and clicks."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sightrank.api import Event
from sightrank.clock import epoch_seconds
from sightrank.errors import Invalid, TooLarge
from sightrank.features.types import AdHistory
from sightrank.features.vocabulary import token
from sightrank.limits import MAX_EVENTS
from sightrank.storage.events import Impression
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.recorder import Recorder
from sightrank_service.feedback.recordings import RecordingReader


def store_events(
    workspace: Workspace, recorder: Recorder, events: Sequence[Event], histories: Mapping[str, int]
) -> bool:
    """Stores a batch, and adds its clicks to the named `histories`. Returns whether any user clicked."""

    def add_click(profile: dict[str, Any], ad_id: str) -> None:
        for name, length in histories.items():
            history = AdHistory.parse_stored(profile.get(name))
            profile[name] = [*(history if isinstance(history, list) else []), ad_id][-length:]

    if not (impressions := _parse(events)):
        return False
    recorder.try_flush()  # so that these events can be joined as soon as they are acknowledged
    clickers = _clickers(workspace, events) if histories else {}
    workspace.events.add(impressions, clickers, add_click)
    return bool(clickers)


def _parse(events: Sequence[Event]) -> list[Impression]:
    """Checks every event, so that a batch is stored whole or not at all."""
    if len(events) > MAX_EVENTS:
        raise TooLarge(f"a batch may have at most {MAX_EVENTS} events", "events")
    now, found = time.time(), []
    for index, event in enumerate(events):
        ids = (event.request_id, str(event.ad_id))
        if "\0" in ids[0] or "\0" in ids[1] or not ids[1].strip():
            raise Invalid("an ID may not be blank, or hold a NUL character", f"events[{index}]")
        moment = now if event.time is None else _seconds(event.time, f"events[{index}].time")
        if moment <= 0:
            raise Invalid("this time is unset; send a real one, or leave it out", f"events[{index}].time")
        if event.type == "click":
            found.append(Impression(*ids, None, moment, event.position, None, event.charge))
        else:
            found.append(Impression(*ids, moment, None, event.position, event.charge, None))
    return found


def _seconds(moment: float | str, field: str) -> float:
    try:
        return epoch_seconds(moment)
    except ValueError:
        raise Invalid(f"{field} is neither ISO 8601 nor a number", field) from None


def _clickers(workspace: Workspace, events: Sequence[Event]) -> Mapping[tuple[str, str], str]:
    """The user of each click, from the event or else from its recorded request."""
    reader, found = RecordingReader(workspace.files), {}
    for event in events:
        if event.type == "click":
            user_id = token(event.user_id)
            if not user_id and (recording := reader.find(event.request_id)):
                user_id = recording.user_id or ""
            if user_id:
                found[event.request_id, str(event.ad_id)] = user_id
    return found
