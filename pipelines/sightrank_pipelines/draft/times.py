"""Decides which times are features: the row's own, and the moment from which an ad's age counts."""

import numpy as np

from sightrank.arrays import Array
from sightrank_pipelines.draft.columns import MOSTLY, Column
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.roles import holds_times

_START_WORDS = (
    "(creat|launch|start|publi|releas|upload|begin|approv|activat).*|added|listed|posted|live|since"
)
_LATER_WORDS = (
    "(updat|modif|expir|stop|paus|delet|clos|finish|chang|edit|sync|export|click|conver|remov|archiv).*|"
    "end(s|ed)?|last|latest|until|sold"
)
_CALENDAR_DIGITS = r"^20\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])([0-5]\d)?$"
_SLACK_SECONDS = 86_400
"""A report dates its rows at midnight, and two files may be in different time zones."""


def are_real(column: Column) -> bool:
    """Whether the times give the true hour. `2026013109` passes for epoch seconds, and does not."""
    return holds_times(column) and column.share_matching(_CALENDAR_DIGITS) < MOSTLY


def first_shown(listed_ids: Column, logged_ids: Column, shown_at: Array) -> Array:
    """When the sample first shows each row of the ads file, or NaN."""
    first = np.full(len(listed_ids.codes) + 1, np.nan)
    np.fmin.at(first, np.append(listed_ids.rows_of(logged_ids.values), -1)[logged_ids.codes], shown_at)
    return first[:-1]


def of_ad(column: Column, shown_at: Array) -> Guess:
    """Guesses the use of a time that is fixed for each ad. `shown_at` is when each row was shown, or NaN."""
    name, ages = column.name, shown_at - column.times
    if not are_real(column):
        return Guess(name, f"write times such as {column.values[0]} as ISO 8601, like 2026-01-31", sure=False)
    if column.mentions(_LATER_WORDS):
        reason = "by its name it is set after the ad is shown, so it would leak how the ad did"
        return Guess(name, reason, sure=False)
    if (ages < -_SLACK_SECONDS).sum() > (1 - MOSTLY) * np.isfinite(ages).sum():
        return Guess(name, "ads were shown before this time, so it could leak how they did", sure=False)
    if np.isnan(shown_at).all():
        return Guess(
            name, "it could give the ad's age, but the log has no real times to count to", sure=False
        )
    if column.mentions(_START_WORDS):
        return Guess(name, "it gives the ad's age", side="ad", type="time")
    reason = "it gives the ad's age; remove it if it can change after the ad is first shown"
    return Guess(name, reason, sure=False, side="ad", type="time")
