"""The first schema."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

# For each table: its key columns, its required columns and its optional ones.
_TEXT, _BIG, _INT, _REAL, _FLAG = sa.Text, sa.BigInteger, sa.Integer, sa.Double, sa.Boolean
_TABLES: dict[str, tuple[dict[str, type], dict[str, type], dict[str, type]]] = {
    "state": ({}, {"change": _BIG}, {"canary": _TEXT, "canary_share": _REAL, "staged": _TEXT}),
    "changes": ({"change": _BIG}, {"mark": _TEXT, "topic": _TEXT, "time": _REAL}, {}),
    "ads": (
        {"ad_id": _TEXT},
        {"source": _TEXT, "deleted": _FLAG, "features": _TEXT, "change": _BIG},
        {"owner": _TEXT, "image_sha256": _TEXT},
    ),
    "past_ads": (
        {"ad_id": _TEXT, "change": _BIG},
        {"deleted": _FLAG, "features": _TEXT, "replaced": _REAL},
        {"image_sha256": _TEXT},
    ),
    "encodings": ({"encoder": _TEXT, "sha256": _TEXT}, {"encoding": sa.LargeBinary}, {"first_id": _INT}),
    "bundles": ({"id": _TEXT}, {"kind": _TEXT, "fingerprint": _TEXT, "created": _REAL, "details": _TEXT}, {}),
    "promotions": ({"change": _BIG}, {"model": _TEXT, "rolled_back": _FLAG}, {}),
    "keys": (
        {"id": _TEXT},
        {"sha256": _TEXT, "scope": _TEXT, "created": _REAL, "revoked": _FLAG},
        {"advertiser": _TEXT},
    ),
    "users": ({"sha256": _TEXT}, {"change": _BIG}, {"features": _TEXT, "erased": _REAL}),
    "events": (
        {"request_id": _TEXT, "ad_id": _TEXT},
        {"received": _REAL},
        {
            "shown": _REAL,
            "clicked": _REAL,
            "position": _INT,
            "impression_charge": _REAL,
            "click_charge": _REAL,
        },
    ),
    "outcomes": (
        {"hour": _BIG, "model": _TEXT, "new_ad": _FLAG},
        {"impressions": _BIG, "clicks": _BIG, "predicted": _REAL, "charge": _REAL},
        {},
    ),
}


def upgrade() -> None:
    for table, (key, required, optional) in _TABLES.items():
        op.create_table(
            table,
            *(sa.Column(name, kind, primary_key=True, autoincrement=False) for name, kind in key.items()),
            *(sa.Column(name, kind, nullable=False) for name, kind in required.items()),
            *(sa.Column(name, kind) for name, kind in optional.items()),
        )
    op.create_index("ads_by_change", "ads", ["change", "ad_id"])
    op.create_index("ads_by_image", "ads", ["image_sha256"])
    op.create_index("encodings_by_first_id", "encodings", ["encoder", "first_id"])
    op.create_index("ix_users_change", "users", ["change"])
    op.execute("INSERT INTO state (change) VALUES (0)")
    op.execute(
        f"INSERT INTO changes (change, mark, topic, time) VALUES (0, '{secrets.token_hex(8)}', 'setup', 0)"
    )
