"""The database's tables. A change here needs a migration beside the others, and a test checks that."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
    true,
)

metadata = MetaData()
# Text that sorts by its bytes. PostgreSQL compares keys more slowly by a language's rules.
_KEY = Text().with_variant(Text(collation="C"), "postgresql")
_TO_SALT = text("erased IS NOT NULL")

# One row. Writers lock it to take their change number, so numbers follow commit order.
state = Table(
    "state",
    metadata,
    Column("change", BigInteger, nullable=False),
    Column("canary", Text),
    Column("canary_share", Double),
    Column("staged", Text),
    Column("salt", Text),
    Column("canary_since", Double),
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
    Column("paused", Boolean, nullable=False, server_default=false()),
    Index("ads_by_change", "change", "ad_id"),
    Index("ads_by_owner", "owner", "ad_id"),
)
_IS_PAUSED = ads.c.paused == true()
Index("paused_ads", ads.c.ad_id, sqlite_where=_IS_PAUSED, postgresql_where=_IS_PAUSED)

# All the joined impressions and clicks of each ad ID.
ad_counts = Table(
    "ad_counts",
    metadata,
    Column("ad_id", _KEY, primary_key=True),
    Column("impressions", BigInteger, nullable=False),
    Column("clicks", BigInteger, nullable=False),
    sqlite_with_rowid=False,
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

# The requests that were scored in each arm of the canary's test.
arm_requests = Table(
    "arm_requests",
    metadata,
    Column("canary_since", Double, primary_key=True),
    Column("began", Double, primary_key=True),
    Column("is_canary", Boolean, primary_key=True),
    Column("requests", BigInteger, nullable=False),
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

# Profiles, by the hash of the user's ID. `clicks` remembers the latest clicks, of which the last `placed`
# came after the profile was stored. Only 0.1.0 sets `erased`, and `Users` moves those rows to `erased_users`.
users = Table(
    "users",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("features", Text),
    Column("erased", Double),
    Column("change", BigInteger, nullable=False, index=True),
    Column("clicks", Text),
    Column("placed", Integer),
)

Index("users_to_salt", users.c.erased, sqlite_where=_TO_SALT, postgresql_where=_TO_SALT)

# Keyed by a salted hash, so that a deleted user leaves a tombstone but no ID.
erased_users = Table(
    "erased_users",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("erased", Double, nullable=False),
    Column("returned", Boolean, nullable=False),
    Column("change", BigInteger, nullable=False, index=True),
)

# Where 0.1.0 keeps events. The joiner moves them to the inbox, also while old and new servers run together.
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


# Batches of events that are not joined yet.
inbox = Table(
    "inbox",
    metadata,
    Column("id", Text, primary_key=True),
    Column("received", Double, nullable=False, index=True),
    Column("due", Double, nullable=False),
    Column("state", Text, nullable=False),
    Column("size", Integer, nullable=False),
    Column("events", LargeBinary, nullable=False),
)

# One row. Joiners lock it to take their batch number, so that they commit one at a time.
joins = Table(
    "joins",
    metadata,
    Column("batch", BigInteger, nullable=False),
    Column("closed_before", Text, nullable=False),
    Column("joined", BigInteger, nullable=False),
    Column("unrecorded", BigInteger, nullable=False),
    Column("dropped", BigInteger, nullable=False),
)

# What has been reported of each request whose click window is open. Request IDs are in time order.
open_requests = Table(
    "open_requests",
    metadata,
    Column("request_id", _KEY, primary_key=True),
    Column("touched", Double, nullable=False),
    Column("state", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)

# A bit for each request of a recorded segment that has left `open_requests`.
closed_requests = Table(
    "closed_requests",
    metadata,
    Column("segment", Text, primary_key=True),
    Column("places", LargeBinary, nullable=False),
)

# Joined rows that wait until there are enough of them for a file.
staged_impressions = Table(
    "staged_impressions",
    metadata,
    Column("batch", BigInteger, primary_key=True, autoincrement=False),
    Column("hour", Text, primary_key=True),
    Column("staged", Double, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

# The files of joined rows. One whose `size` is 0 was dropped before any build took it.
impression_files = Table(
    "impression_files",
    metadata,
    Column("key", Text, primary_key=True),
    Column("hour", Text, nullable=False),
    Column("written", Double, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("impressions", BigInteger, nullable=False),
    Column("built", Boolean, nullable=False),
    Column("erased_through", BigInteger, nullable=False),
)

# One user's clicks and expected clicks on one ad, for a day, under a salted hash of the two.
user_clicks = Table(
    "user_clicks",
    metadata,
    Column("pair", BigInteger, primary_key=True, autoincrement=False),
    Column("clicks", Double, nullable=False),
    Column("expected", Double, nullable=False),
    Column("since", Double, nullable=False, index=True),
)

# The models that live evidence is kept for. The batches up to `after_batch` are replayed for a new one.
corrected_models = Table(
    "corrected_models",
    metadata,
    Column("model", Text, primary_key=True),
    Column("after_batch", BigInteger, nullable=False),
    Column("replayed", Boolean, nullable=False),
    Column("claimed", Double, nullable=False),
)

# Each ad's clicks and expected clicks in one span of time, and how much they count now.
cohorts = Table(
    "cohorts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("batch", BigInteger, nullable=False),
    Column("last", Double, nullable=False),
    Column("click_weight", Double, nullable=False),
    Column("expected_weight", Double, nullable=False),
    Column("shift", Double, nullable=False),
)

# Apart from `cohorts`, whose rows are rewritten every second.
cohort_contents = Table(
    "cohort_contents",
    metadata,
    Column("id", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)
