"""The catalogue: every ad, its owner, and where it came from."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from sightrank.errors import Forbidden, NotFound
from sightrank.storage import schema
from sightrank.storage.database import Database, as_json, rows_in

_table = schema.ads
_CONTENT = ("features", "image_sha256", "deleted")


class Ad(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    ad_id: str
    features: dict[str, Any] = {}
    image_sha256: str | None = None
    deleted: bool = False
    change: int = 0
    source: Literal["file", "upload"] = "file"
    owner: str | None = None

    def same_content(self, other: "Ad") -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in _CONTENT)


class AdVersion(NamedTuple):
    """An ad as it was from one change on. Its features are JSON."""

    change: int
    features: str
    image_sha256: str | None


_SELECT = sa.select(*(_table.c[name] for name in Ad.__struct_fields__))
_decode = msgspec.json.Decoder().decode


def _ads(rows: Iterable[Any]) -> list[Ad]:
    return [Ad(ad_id, _decode(features), *rest) for ad_id, features, *rest in rows]


def follows_file(stored: Ad | None) -> bool:
    """Whether a spec's file may overwrite this ad: it never undoes an upload or a deletion."""
    return stored is None or (stored.source == "file" and not stored.deleted)


Decide = Callable[[Ad, Ad | None], Ad | None]
"""From the offered ad and the stored one, the ad to store, if any."""


class Ads:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(self, ad_ids: Iterable[str]) -> dict[str, Ad]:
        """Deleted ads are included."""
        with self._database.connect() as connection:
            return _find(connection, ad_ids)

    def get(self, ad_id: str, advertiser: str | None) -> Ad:
        return _visible(self.find([ad_id]).get(ad_id), ad_id, advertiser)

    def check_owner(self, ad_id: str, advertiser: str) -> None:
        _check_owner(self.find([ad_id]).get(ad_id), advertiser)

    def changed(self, after: int = -1, until: int | None = None, page: int = 4_000) -> Iterator[list[Ad]]:
        """Pages of the ads whose last change is in `(after, until]`, in the order of change."""
        query = _SELECT.order_by(_table.c.change, _table.c.ad_id).limit(page)
        if until is not None:
            query = query.where(_table.c.change <= until)
        start = _table.c.change > after
        while ads := _ads(self._database.rows(query.where(start))):
            yield ads
            if len(ads) < page:
                return
            start = sa.tuple_(_table.c.change, _table.c.ad_id) > (ads[-1].change, ads[-1].ad_id)

    def active(self) -> Iterator[Ad]:
        return (ad for page in self.changed() for ad in page if not ad.deleted)

    def count(self) -> int:
        """Deleted ads are left out."""
        return int(self._database.column(sa.select(sa.func.count()).where(~_table.c.deleted))[0])

    def versions(self, ad_ids: Iterable[str], first: int, last: int) -> dict[str, list[AdVersion]]:
        """Each ad's versions that were current at some change from `first` to `last`, oldest first."""
        past, earlier = schema.past_ads, schema.past_ads.alias()
        at_first = sa.select(sa.func.max(earlier.c.change)).where(
            earlier.c.ad_id == _table.c.ad_id, earlier.c.change <= first
        )
        in_range = past.c.change.between(sa.func.coalesce(at_first.scalar_subquery(), 0), last)
        replaced = sa.select(past.c.ad_id, *past.c[AdVersion._fields]).order_by(past.c.change)
        replaced = replaced.join_from(_table, past, (past.c.ad_id == _table.c.ad_id) & in_range)
        found: dict[str, list[AdVersion]] = {}
        with self._database.connect() as connection:
            current = sa.select(_table.c.ad_id, *_table.c[AdVersion._fields])
            rows = rows_in(connection, current, _table.c.ad_id, ad_ids)
            changed = (ad_id for ad_id, change, _, _ in rows if change > first)
            for ad_id, *version in (*rows_in(connection, replaced, _table.c.ad_id, changed), *rows):
                found.setdefault(ad_id, []).append(AdVersion(*version))
        return found

    def upload(
        self, ads: Sequence[Ad], advertiser: str | None, check: Callable[[sa.Connection], None], claim: bool
    ) -> int:
        """Replaces ads as an upload does. With `claim`, even an unchanged ad stops following its file."""

        def decide(ad: Ad, stored: Ad | None) -> Ad | None:
            _check_owner(stored, advertiser)
            if stored and stored.same_content(ad) and (stored.source == "upload" or not claim):
                return None
            return msgspec.structs.replace(ad, source="upload", owner=stored.owner if stored else advertiser)

        return self._write(ads, decide, check)

    def refresh(self, ads: Sequence[Ad]) -> int:
        """Brings ads in line with a spec's file."""
        return self._write(
            ads, lambda ad, old: ad if follows_file(old) and not (old and old.same_content(ad)) else None
        )

    def delete(self, ad_id: str, advertiser: str | None) -> None:
        def decide(ad: Ad, stored: Ad | None) -> Ad:
            return Ad(ad_id, deleted=True, source="upload", owner=_visible(stored, ad_id, advertiser).owner)

        self._write([Ad(ad_id)], decide)

    def _write(
        self, ads: Sequence[Ad], decide: Decide, check: Callable[[sa.Connection], None] | None = None
    ) -> int:
        """Calls `decide` under the writers' lock, so that nothing changes between reading and writing."""
        offered = {ad.ad_id: ad for ad in ads}
        with self._database.change("ads") as (connection, change):
            if check:
                check(connection)
            stored = _find(connection, offered)
            chosen = [new for ad in offered.values() if (new := decide(ad, stored.get(ad.ad_id)))]
            now = time.time()
            past = [_row(old) | {"replaced": now} for ad in chosen if (old := stored.get(ad.ad_id))]
            self._database.replace(connection, schema.past_ads, past)
            rows = [_row(ad) | {"change": change, "source": ad.source, "owner": ad.owner} for ad in chosen]
            self._database.replace(connection, _table, rows)
        return len(chosen)


def _find(connection: sa.Connection, ad_ids: Iterable[str]) -> dict[str, Ad]:
    return {ad.ad_id: ad for ad in _ads(rows_in(connection, _SELECT, _table.c.ad_id, ad_ids))}


def _row(ad: Ad) -> dict[str, Any]:
    row = {name: getattr(ad, name) for name in ("ad_id", "change", *_CONTENT)}
    return row | {"features": as_json(ad.features)}


def _check_owner(stored: Ad | None, advertiser: str | None) -> None:
    if stored and advertiser not in (None, stored.owner):
        raise Forbidden(f"ad ID {stored.ad_id!r} is taken by someone else", "ad_id")


def _visible(ad: Ad | None, ad_id: str, advertiser: str | None) -> Ad:
    """Raises the same error for another advertiser's ad as for one that does not exist."""
    if ad is None or ad.deleted or advertiser not in (None, ad.owner):
        raise NotFound(f"there is no ad {ad_id!r}", "ad_id")
    return ad
