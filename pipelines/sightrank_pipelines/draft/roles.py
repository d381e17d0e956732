"""Finds the columns that `[data]` names: by their names where the values agree, and else by their values."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sightrank.errors import Invalid
from sightrank.tables.cells import PLAUSIBLE_TIMES
from sightrank.tables.sources import spelling
from sightrank_pipelines.draft.columns import MOSTLY, Column, named
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.reports import CLICK_COUNTS

REQUEST_ID = "(request|auction|impression|event|session|pageview|row)id"
TIME_WORDS = "time|timestamp|ts|date|datetime|epoch|at|when|created|updated|modified|published|launched"

_LABELS = ("(is|was|has|did)?click(ed|s)?", "label|target|y")
_AD_IDS = ("ad(vert)?(id)?", "(creative|banner)(id)?", "(item|product|offer|listing)(id)?|sku")
_PEOPLE = "visitor|customer|member|viewer|cookie|shopper|buyer|consumer|subscriber|reader|player|guest|person"
_USER_IDS = ("user(id)?|uid", f"({_PEOPLE})(id)?")
_NEARLY_USER_IDS = (
    f"(user|visitor).*(id|hash|key)|(hashed|anon|anonymous)?(user|{_PEOPLE})(id|uuid|guid|hash|key)",
    "(device|client|account|profile|household|anonymous|distinct)id|idfa|gaid",
)
_MANY_USERS = 100
_COUNTERS = "time(stamp)?|ts|date(time)?"
_ROW_TIMES = "(event|impression|request)?(time|timestamp|ts|date|datetime|epoch|at|when)|day"
_PICTURE_FILE = r"(?i)\.(png|jpe?g|gif|webp|avif|bmp|tiff?|hei[cf])($|\?)"
_PICTURES_CHECKED = 200


def _others(columns: Sequence[Column], chosen: Column) -> str:
    names = [column.name for column in columns if column is not chosen]
    return f"; it could be {', '.join(names[:4])}" if names else ""


def label(log: Sequence[Column]) -> Guess:
    binary = [column for column in log if column.is_binary]
    if found := named(binary, _LABELS):
        return Guess(found.name, "by its name and its two values", role="label")
    two_valued = [column for column in log if len(column.values) == 2]
    if found := named(log, [_LABELS[0], *CLICK_COUNTS]) or named(two_valued, _LABELS):
        return Guess(found.name, "by its name", role="label")
    if not (binary := [column for column in binary if 0 < np.nanmean(column.labels) < 1]):
        raise Invalid(
            "no column of the log holds a click label, such as 1/0, true/false or yes/no; "
            "for a report of counts, name them with --label and --impressions"
        )
    found = min(binary, key=lambda column: (not column.mentions("click.*"), np.nanmean(column.labels)))
    reason = f"it has two values, but its name does not say that it is the click{_others(binary, found)}"
    return Guess(found.name, reason, sure=False, role="label")


def ad_id(log: Sequence[Column], ads: Sequence[Column]) -> Guess:
    if ads:
        return _shared_id(log, ads)
    if found := named(log, _AD_IDS):
        return Guess(found.name, "by its name", role="ad_id")
    log = [column for column in log if not (holds_times(column) or column.is_called(_COUNTERS))]
    keys = [c for c in log if c.filled.mean() >= MOSTLY and 1 < len(c.values) <= len(c.codes) / 3]
    if not keys:
        raise Invalid("no column of the log looks like an ad's ID; name it with --ad-id")
    fixed = {key: sum(other.is_fixed_by(key) for other in log if other is not key) for key in keys}
    keys.sort(key=lambda key: (-fixed[key], -len(key.values)))
    reason = f"no name says which is the ad, and this column fixes the most others{_others(keys, keys[0])}"
    return Guess(keys[0].name, reason, sure=False, role="ad_id")


def _shared_id(log: Sequence[Column], ads: Sequence[Column]) -> Guess:
    keys = {spelling(column.name): column for column in ads if column.is_unique and column.filled.all()}
    listed = {spelling(column.name): column for column in ads}
    shared = [column for column in log if spelling(column.name) in listed]
    if found := named(shared, _AD_IDS):
        return Guess(found.name, "by its name, which both files have", role="ad_id")
    if found := named(log, _AD_IDS[:1]):
        raise Invalid(f"the ads file has no column {found.name!r}; give the ad's ID one name in both files")
    if not (shared := [column for column in shared if spelling(column.name) in keys]):
        raise Invalid("the log and the ads file share no column of IDs; give the ad's ID one name in both")
    found = max(shared, key=lambda column: len(set(column.values) & set(keys[spelling(column.name)].values)))
    reason = f"both files have it, and the ads file lists each value once{_others(shared, found)}"
    return Guess(found.name, reason, sure=len(shared) == 1, role="ad_id")


def user_id(log: Sequence[Column]) -> Guess | None:
    log = [column for column in log if column.values]
    if found := named(log, _USER_IDS):
        return Guess(found.name, "by its name", role="user_id")
    if found := named(log, _NEARLY_USER_IDS):
        return Guess(found.name, "the nearest thing to a user's ID, by its name", sure=False, role="user_id")
    keys = [c for c in log if c.mentions("id") and len(c.values) >= _MANY_USERS and not c.is_unique]
    if keys := [key for key in keys if not key.is_called("|".join([*_AD_IDS, REQUEST_ID]))]:
        found = max(keys, key=lambda column: len(column.values))
        return Guess(found.name, "no name says which is the user; if it is this, run again with --user-id")
    return None


def holds_times(column: Column) -> bool:
    """Any number could be epoch seconds, so numbers need a name that says so."""
    plausible = (column.times > PLAUSIBLE_TIMES[0]) & (column.times < PLAUSIBLE_TIMES[1])
    if column.is_numeric:
        return column.mentions(TIME_WORDS) and column.share(plausible) >= MOSTLY
    return column.share(np.isfinite(column.times)) >= MOSTLY


def time(log: Sequence[Column], ad: Column) -> Guess | None:
    log = [column for column in log if column.is_called(_ROW_TIMES) or not column.is_fixed_by(ad)]
    log = [column for column in log if column.filled.mean() >= MOSTLY and len(column.values) > 1]
    if not (times := [column for column in log if holds_times(column)]):
        counter = named([column for column in log if column.is_numeric], [_COUNTERS])
        reason = "its numbers are not epoch times, so they only order the rows"
        return Guess(counter.name, reason, sure=False, role="time") if counter else None
    plain = named(times, [_ROW_TIMES])
    found = plain or max(times, key=lambda column: len(column.values))
    reason = f"it holds times{'' if plain else _others(times, found)}"
    return Guess(found.name, reason, sure=bool(plain) or len(times) == 1, role="time")


def position(log: Sequence[Column]) -> Guess | None:
    ranks = [column for column in log if column.is_whole and len(column.values) > 1]
    if found := named(ranks, ["(ad|slot|display)?(pos|position|rank)|slot"]):
        return Guess(found.name, "the ad's position, whose effect training sets aside", role="position")
    return None


def image(ads: Sequence[Column], folder: Path) -> Guess | None:
    by_name = named(ads, ["(image|picture|img)(path|file|url)?"])
    paths = [c for c in ads if c.values and (c.share_matching(_PICTURE_FILE) > 0.5 or c is by_name)]
    if not paths:
        return None

    def missing(column: Column) -> list[str]:
        """`Path.is_file` would raise for a cell that is too long to be a path."""
        names = column.values[:_PICTURES_CHECKED]
        return [name for name in names if not os.path.isfile(folder / name.replace("\\", "/"))]  # noqa: PTH113

    found = min(paths, key=lambda column: len(missing(column)) / len(column.values[:_PICTURES_CHECKED]))
    if found.share_matching("^https?://") > 0.5:
        return Guess(found.name, "URLs are not fetched: save the pictures, and list their paths", sure=False)
    if absent := missing(found):
        reason = f"paths start at the ads file's folder, where {absent[0]} was not found"
        return Guess(found.name, reason, sure=False, role="image")
    return Guess(found.name, "it names picture files", role="image")


def description(ads: Sequence[Column]) -> Guess | None:
    reason = "the text that teaches the codebook what pictures mean"
    names = ["(ad)?desc(ription)?", "(ad)?(text|copy|body)|caption"]
    if found := named([column for column in ads if column.values], names):
        return Guess(found.name, reason, role="description")
    if not (texts := [column for column in ads if column.share_matching(r"\S \S+ \S") > 0.5]):
        return None
    found = max(texts, key=lambda column: np.mean([*map(len, column.values)]))
    return Guess(found.name, f"{reason}: the longest{_others(texts, found)}", len(texts) == 1, "description")
