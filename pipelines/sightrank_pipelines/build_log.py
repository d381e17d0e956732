"""`events build`: writes the training log, as one Parquet file for each hour of requests."""

import shutil
import time
from collections import Counter
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from sightrank.clock import DAY, HOUR
from sightrank.progress import progress
from sightrank.storage.encodings import content_hash
from sightrank.storage.files import replacing
from sightrank.storage.impressions import ImpressionFile
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.built_hours import COUNTS, HourBuilder, is_hour
from sightrank_service.feedback.impression_retention import count_as_dropped, erase_users
from sightrank_service.feedback.impression_rows import fetched, write_files
from sightrank_service.feedback.joiner import Joiner
from sightrank_service.feedback.request_ids import hour_at
from sightrank_service.joining import second_opinions

_STATE, _LOCK = ".sightrank-build.json", ".sightrank-build.lock"
_SAVE_SECONDS = 10


class _Hour(msgspec.Struct):
    """`files` are the joined files that it was built from, and `settled` is false while a window is open."""

    counts: dict[str, int]
    files: list[str] = []
    settings: str = ""
    settled: bool = True
    erased_through: int = -1
    """The last change whose deleted users are out of its file."""


class _State(msgspec.Struct):
    """What lets a build pass over the hours that have not changed. Without it a build is only slower."""

    salt: str
    hours: dict[str, _Hour] = {}
    format: int = 1


class BuiltLog(NamedTuple):
    """`counts` cover the whole folder. The other two cover what this run built, and the last day."""

    counts: dict[str, int]
    impressions: int
    lost: int


def build_log(workspace: Workspace, out: Path, window_seconds: float) -> BuiltLog:
    """Brings a folder up to date. A row that is there stays, unless its user is deleted."""
    builder = HourBuilder(workspace, out, window_seconds)
    Joiner(workspace, second_opinions(workspace)).drain()
    write_files(workspace, however_few=True)
    erase_users(workspace)
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / _LOCK):
        for leftover in out.glob(".partial-*"):
            shutil.rmtree(leftover)
        log = _Folder(workspace, out, builder)
        news = log.update()
    totals, recent = Counter(dict.fromkeys(COUNTS, 0)), Counter[str]()
    for hour, built in log.state.hours.items():
        totals.update(built.counts)
        recent.update(built.counts if hour in news or hour > hour_at(time.time() - DAY + HOUR) else {})
    lost = recent["unrecorded"] + recent["dropped"]
    return BuiltLog(dict(totals), lost + recent["rows"] + recent["open"] + recent["deleted_users_rows"], lost)


class _Folder:
    def __init__(self, workspace: Workspace, out: Path, builder: HourBuilder) -> None:
        self._workspace, self._out, self._builder = workspace, out, builder
        self._settings, self._saved = content_hash(builder.settings), time.monotonic()
        self.state = _State(content_hash(workspace.users.salt))
        if (path := out / _STATE).exists():
            stored = msgspec.json.decode(path.read_bytes(), type=_State)
            self.state = stored if stored.salt == self.state.salt else self.state

    def update(self) -> set[str]:
        """Returns the hours that had new joined rows."""
        hours, there = self.state.hours, self._look_at_files()
        joined = {
            hour: list(its) for hour, its in groupby(self._workspace.impressions.files(), attrgetter("hour"))
        }
        news = {hour for hour, files in joined.items() if not self._has(hour, files)}
        stale = [hour for hour in joined if hour in news or not self._is_final(hours[hour])]
        sizes = {hour: sum(file.impressions for file in joined[hour]) for hour in stale}
        with progress("Building the log", sum(sizes.values())) as advance:
            for hour, size in sizes.items():
                self._build(hour, joined[hour])
                advance(size)
        for hour in there:
            self._erase_users(hour)
        self._save()
        settled = [file for hour, files in joined.items() if hours[hour].settled for file in files]
        self._workspace.impressions.mark_built([file.key for file in settled if not file.built])
        return news

    def _look_at_files(self) -> set[str]:
        """Returns the hours that have a file, and brings the state in line with them."""
        hours, there = (
            self.state.hours,
            {path.stem for path in self._out.glob("*.parquet") if is_hour(path.stem)},
        )
        for hour in [hour for hour, built in hours.items() if hour not in there and built.counts.get("rows")]:
            del hours[hour]
        hours |= {hour: _Hour(self._builder.counts_in(hour)) for hour in there - hours.keys()}
        return there

    def _is_final(self, built: _Hour) -> bool:
        return built.settled and built.settings == self._settings

    def _erase_users(self, hour: str) -> None:
        built, builder = self.state.hours[hour], self._builder
        if built.erased_through < builder.erasures.last_change and (removed := builder.erase_users(hour)):
            removed += built.counts.get("deleted_users_rows", 0)
            built.counts |= builder.counts_in(hour) | {"deleted_users_rows": removed}
        built.erased_through = builder.erasures.last_change

    def _has(self, hour: str, files: list[ImpressionFile]) -> bool:
        return hour in self.state.hours and {file.key for file in files} <= set(self.state.hours[hour].files)

    def _build(self, hour: str, files: list[ImpressionFile]) -> None:
        before = self.state.hours.get(hour, _Hour({}))
        with fetched(self._workspace, [file for file in files if not file.is_dropped]) as paths:
            is_whole = set(before.files) <= paths.keys()
            counts = self._builder.build(hour, list(paths.values()), is_whole)
        gone = [
            file
            for file in files
            if file.key not in paths and not file.built and file.key not in before.files
        ]
        count_as_dropped(self._workspace, gone)
        counts["dropped"] = before.counts.get("dropped", 0) + sum(file.impressions for file in gone)
        if not is_whole:  # the files that went may have held rows whose window was still open
            counts["dropped"] += max(sum(before.counts.get(n, 0) - counts[n] for n in ("rows", "open")), 0)
        keys = sorted({*before.files, *(file.key for file in files)})
        self.state.hours[hour] = _Hour(
            counts, keys, self._settings, not counts["open"], before.erased_through
        )
        self._erase_users(hour)
        if time.monotonic() > self._saved + _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        with replacing(self._out / _STATE) as scratch:
            scratch.write_bytes(msgspec.json.encode(self.state))
        self._saved = time.monotonic()
