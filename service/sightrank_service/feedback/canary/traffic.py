"""Sums up each user's joined rows since a canary began."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sightrank.arrays import Array
from sightrank.storage.impressions import ImpressionFile
from sightrank.storage.workspace import Workspace
from sightrank.tables import sql
from sightrank_service.feedback.impression_rows import fetched, merged, unpacked
from sightrank_service.feedback.request_ids import hour_at

_CHARGE_STEPS = 1_000
"""Users whose charges are within one part in this many share an entry, so that the entries stay few."""


class Traffic(NamedTuple):
    """Each entry stands for `users` users with the same figures. An anonymous request is one user."""

    is_canary: Array
    is_anonymous: Array
    users: Array
    requests: Array
    impressions: Array
    clicks: Array
    charged_requests: Array
    charge: Array


class Span(NamedTuple):
    """When the first and the last of some requests were scored."""

    first: float
    last: float


def read_traffic(workspace: Workspace, canary: str, since: float) -> tuple[Traffic, Span | None]:
    """The span is None until an impression has been joined."""
    is_canary, window = f"model = {sql.literal(canary)}", workspace.settings.click_window_seconds
    with sql.connect() as connection:
        connection.execute(
            "CREATE TABLE hourly (is_canary BOOL, user UBIGINT, users BIGINT, requests BIGINT, "
            "impressions BIGINT, clicks BIGINT, charged BIGINT, charge DOUBLE, last DOUBLE)"
        )
        for paths in _hours(workspace, since):
            impressions = f"FROM ({merged(paths)}) WHERE NOT is_erased AND scored >= {since!r}"
            connection.execute(_add_hour(impressions, is_canary, window))
        [(last,)] = connection.execute("SELECT max(last) FROM hourly").fetchall()
        columns = connection.execute(_ALIKE_USERS).fetchnumpy()
    return Traffic(**columns), None if last is None else Span(since, last)


def _add_hour(impressions: str, is_canary: str, window_seconds: float) -> str:
    """The SQL that adds a row for each user of an hour, and for each group of like anonymous requests."""
    requests = f"""
        SELECT any_value({is_canary}) AS is_canary, any_value(if(user_id <> '', hash(user_id), NULL)) AS user,
            count(*) AS shown, count(*) FILTER (clicked - time <= {window_seconds!r}) AS clicked,
            sum(coalesce(impression_charge, 0) + coalesce(click_charge, 0)) AS paid, max(scored) AS scored
        {impressions} GROUP BY hash(request_id)"""
    return f"""
        INSERT INTO hourly
        SELECT is_canary, user, if(user IS NULL, count(*), 1), count(*), sum(shown), sum(clicked),
            count(*) FILTER (paid > 0), sum(paid), max(scored)
        FROM ({requests})
        GROUP BY is_canary, user,
            if(user IS NULL, shown, 0), if(user IS NULL, clicked, 0), if(user IS NULL, {_step("paid")}, 0)"""


def _step(charge: str) -> str:
    return f"round({_CHARGE_STEPS} * ln(greatest({charge}, 1e-300)))"


_ALIKE_USERS = f"""
    WITH each_user AS (
        SELECT is_canary, false AS is_anonymous, 1 AS users, sum(requests) AS requests,
            sum(impressions) AS impressions, sum(clicks) AS clicks,
            sum(charged) AS charged, sum(charge) AS paid
        FROM hourly WHERE user IS NOT NULL GROUP BY is_canary, user
        UNION ALL
        SELECT is_canary, true, users, 1, impressions / users, clicks / users, charged / users, charge / users
        FROM hourly WHERE user IS NULL)
    SELECT is_canary, is_anonymous, sum(users)::DOUBLE AS users, requests::DOUBLE AS requests,
        impressions, clicks, charged AS charged_requests, sum(paid * users) / sum(users) AS charge
    FROM each_user
    GROUP BY is_canary, is_anonymous, requests, impressions, clicks, charged, {_step("paid")}"""


def _hours(workspace: Workspace, since: float) -> Iterator[list[Path]]:
    """Each hour's files of joined rows, oldest first. All the rows of a request are in one hour."""
    # A request's ID, which gives its hour, may be a little older than the request.
    oldest, store = hour_at(since - 60), workspace.impressions
    with workspace.scratch() as scratch:
        # Staged rows are read first. If they move to a file meanwhile, the repeats merge.
        paths, files = defaultdict[str, list[Path]](list), defaultdict[str, list[ImpressionFile]](list)
        staged = sorted(store.staged(), key=attrgetter("hour"))
        for hour, run in groupby(staged, attrgetter("hour")):
            if hour >= oldest and (contents := store.read_staged(list(run))):
                pq.write_table(pa.concat_tables(map(unpacked, contents)), scratch / hour)
                paths[hour].append(scratch / hour)
        for file in store.files():
            if file.hour >= oldest and not file.is_dropped:
                files[file.hour].append(file)
        for hour in sorted({*paths, *files}):
            with fetched(workspace, files[hour]) as found:
                if found or paths[hour]:
                    yield [*paths[hour], *found.values()]
