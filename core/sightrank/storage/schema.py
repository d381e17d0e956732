"""The database's tables. A change here needs a migration beside the others, and a test checks that."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# One row. Writers lock it to take their change number, so numbers follow commit order.
state = Table(
    "state",
    metadata,
    Column("change", BigInteger, nullable=False),
    Column("canary", Text),
    Column("canary_share", Double),
    Column("staged", Text),
)

# A random mark for each change, by which a scorer notices that a backup has replaced its history.
changes = Table(
    "changes",
    metadata,
    Column("change", BigInteger, primary_key=True, autoincrement=False),
    Column("mark", Text, nullable=False),
    Column("topic", Text, nullable=False),
    Column("time", Double, nullable=False),
)

ads = Table(
    "ads",
    metadata,
    Column("ad_id", Text, primary_key=True),
    Column("owner", Text),
    Column("source", Text, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("features", Text, nullable=False),
    Column("image_sha256", Text),
    Column("change", BigInteger, nullable=False),
    Index("ads_by_change", "change", "ad_id"),
)

# Versions that were replaced or deleted, so that a log can hold an ad as it was served.
past_ads = Table(
    "past_ads",
    metadata,
    Column("ad_id", Text, primary_key=True),
    Column("change", BigInteger, primary_key=True),
    Column("deleted", Boolean, nullable=False),
    Column("features", Text, nullable=False),
    Column("image_sha256", Text),
    Column("replaced", Double, nullable=False),
)

encodings = Table(
    "encodings",
    metadata,
    Column("encoder", Text, primary_key=True),
    Column("sha256", Text, primary_key=True),
    Column("first_id", Integer),
    Column("encoding", LargeBinary, nullable=False),
    Index("encodings_by_first_id", "encoder", "first_id"),
)
Index("ads_by_image", ads.c.image_sha256)

bundles = Table(
    "bundles",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("created", Double, nullable=False),
    Column("details", Text, nullable=False),
)

promotions = Table(
    "promotions",
    metadata,
    Column("change", BigInteger, primary_key=True, autoincrement=False),
    Column("model", Text, nullable=False),
    Column("rolled_back", Boolean, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sha256", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("advertiser", Text),
    Column("created", Double, nullable=False),
    Column("revoked", Boolean, nullable=False),
)

# Keyed by a hash, so that a deleted user leaves a tombstone but no ID.
users = Table(
    "users",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("features", Text),
    Column("erased", Double),
    Column("change", BigInteger, nullable=False, index=True),
)

# One row for each ad shown. Request IDs start with their time, so the key is also in time order.
events = Table(
    "events",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("ad_id", Text, primary_key=True),
    Column("shown", Double),
    Column("clicked", Double),
    Column("position", Integer),
    Column("impression_charge", Double),
    Column("click_charge", Double),
    Column("received", Double, nullable=False),
)

outcomes = Table(
    "outcomes",
    metadata,
    Column("hour", BigInteger, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("new_ad", Boolean, primary_key=True),
    Column("impressions", BigInteger, nullable=False),
    Column("clicks", BigInteger, nullable=False),
    Column("predicted", Double, nullable=False),
    Column("charge", Double, nullable=False),
)
