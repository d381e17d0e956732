"""Finds the few rows that are dated far after all the others. They would hide every row until then."""

import numpy as np

from sightrank.clock import DAY
from sightrank.progress import note
from sightrank_training.ctr.data.selection import Selection

_MAX_SHARE = 0.01


def without_stray_times(rows: Selection) -> Selection:
    """Cuts at the first gap of over a day among the newest hundredth of the rows."""
    if not (rows.dataset.spec.data.time and rows.summary.rows):
        return rows
    times = np.sort(rows.summary.sample["time"])
    newest = np.append(times[int((1 - _MAX_SHARE) * (len(times) - 1)) :], rows.summary.last_time)
    if not len(gaps := np.flatnonzero(np.diff(newest) > DAY)):
        return rows
    kept = rows.where(lambda block: block["time"] <= newest[gaps[0]] + DAY)
    note(f"Left out {rows.summary.rows - kept.summary.rows:,} rows dated over a day after all the others")
    return kept
