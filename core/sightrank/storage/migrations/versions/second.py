"""Adds the joiner's tables, the live evidence, salted tombstones, and ads' status and counts."""

import secrets
import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

# For each table: its key columns, and the others, which are all required.
_TEXT, _BIG, _INT, _REAL, _FLAG = sa.Text, sa.BigInteger, sa.Integer, sa.Double, sa.Boolean
_BYTES, _KEY = sa.LargeBinary, sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_TABLES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "ad_counts": ({"ad_id": _KEY}, {"impressions": _BIG, "clicks": _BIG}),
    "arm_requests": ({"canary_since": _REAL, "began": _REAL, "is_canary": _FLAG}, {"requests": _BIG}),
    "erased_users": ({"sha256": _TEXT}, {"erased": _REAL, "returned": _FLAG, "change": _BIG}),
    "inbox": (
        {"id": _TEXT},
        {"received": _REAL, "due": _REAL, "state": _TEXT, "size": _INT, "events": _BYTES},
    ),
    "joins": (
        {},
        {"batch": _BIG, "closed_before": _TEXT, "joined": _BIG, "unrecorded": _BIG, "dropped": _BIG},
    ),
    "open_requests": ({"request_id": _KEY}, {"touched": _REAL, "state": _BYTES}),
    "closed_requests": ({"segment": _TEXT}, {"places": _BYTES}),
    "staged_impressions": (
        {"batch": _BIG, "hour": _TEXT},
        {"staged": _REAL, "size": _BIG, "content": _BYTES},
    ),
    "impression_files": (
        {"key": _TEXT},
        {"hour": _TEXT, "written": _REAL, "size": _BIG, "impressions": _BIG}
        | {"built": _FLAG, "erased_through": _BIG},
    ),
    "user_clicks": ({"pair": _BIG}, {"clicks": _REAL, "expected": _REAL, "since": _REAL}),
    "corrected_models": ({"model": _TEXT}, {"after_batch": _BIG, "replayed": _FLAG, "claimed": _REAL}),
    "cohorts": (
        {"id": _TEXT},
        {"model": _TEXT, "batch": _BIG, "last": _REAL}
        | {"click_weight": _REAL, "expected_weight": _REAL, "shift": _REAL},
    ),
    "cohort_contents": ({"id": _TEXT}, {"content": _BYTES}),
}
_UNCOMPRESSED = {"inbox": "events", "staged_impressions": "content", "cohort_contents": "content"}
_HOUR, _DAY = 3_600, 86_400


def upgrade() -> None:
    for table, (key, required) in _TABLES.items():
        op.create_table(
            table,
            *(sa.Column(name, kind, primary_key=True, autoincrement=False) for name, kind in key.items()),
            *(sa.Column(name, kind, nullable=False) for name, kind in required.items()),
            sqlite_with_rowid=table not in ("ad_counts", "open_requests"),
        )
    for table, column in (("erased_users", "change"), ("inbox", "received"), ("user_clicks", "since")):
        op.create_index(f"ix_{table}_{column}", table, [column])
    if op.get_bind().engine.name == "postgresql":
        # These live for moments or are compressed already, so compressing them would only slow the joiner.
        for table, column in _UNCOMPRESSED.items():
            op.execute(f"ALTER TABLE {table} ALTER {column} SET STORAGE EXTERNAL")
    to_salt = sa.text("erased IS NOT NULL")
    op.create_index("users_to_salt", "users", ["erased"], sqlite_where=to_salt, postgresql_where=to_salt)
    op.add_column("ads", sa.Column("paused", _FLAG, nullable=False, server_default=sa.false()))
    is_paused = sa.column("paused") == sa.true()
    op.create_index("paused_ads", "ads", ["ad_id"], sqlite_where=is_paused, postgresql_where=is_paused)
    op.create_index("ads_by_owner", "ads", ["owner", "ad_id"])
    op.add_column("state", sa.Column("salt", _TEXT))
    op.add_column("state", sa.Column("canary_since", _REAL))
    op.add_column("users", sa.Column("clicks", _TEXT))
    op.add_column("users", sa.Column("placed", _INT))
    op.execute(f"UPDATE state SET salt = '{secrets.token_hex(16)}'")
    op.execute(f"INSERT INTO joins VALUES (0, '{_reopen_last_built_hours()}', 0, 0, 0)")


def _reopen_last_built_hours() -> str:
    """Returns the hour from which stored events are added to `outcomes`, where builds put the earlier ones.

    A build leaves its last two hours unfinished. They are counted afresh, if their records can still exist.
    """
    if (newest := op.get_bind().scalar(sa.text("SELECT max(hour) FROM outcomes"))) is None:
        return ""
    first = newest - _HOUR if newest > time.time() - 6 * _DAY else newest + _HOUR
    op.execute(f"DELETE FROM outcomes WHERE hour >= {first}")
    return time.strftime("%Y%m%d%H", time.gmtime(first))
