"""The catalogue: every ad, its owner, its status, and where it came from."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from sightrank.errors import Forbidden, NotFound, SightrankError, TooLarge
from sightrank.limits import MAX_FEATURES_BYTES
from sightrank.parallel import batched
from sightrank.storage import schema
from sightrank.storage.database import Database, as_json, rows_in

Source = Literal["file", "upload"]

_table = schema.ads


class Ad(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    ad_id: str
    features: dict[str, Any] = {}
    image_sha256: str | None = None
    deleted: bool = False
    change: int = 0
    source: Source = "file"
    owner: str | None = None
    paused: bool = False

    def same_content(self, other: "Ad") -> bool:
        mine = self.features, self.image_sha256, self.deleted
        return mine == (other.features, other.image_sha256, other.deleted)


class Patch(msgspec.Struct, frozen=True, gc=False):
    """A change to part of an ad. A feature that is None is removed, and any other None changes nothing."""

    ad_id: str
    features: dict[str, Any] = {}
    image_sha256: str | None = None
    paused: bool | None = None
    may_create: bool = False


class Patched(NamedTuple):
    before: Ad | None
    after: Ad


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
Check = Callable[[sa.Connection], None]
"""Runs under the writers' lock, and stops the write by raising."""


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

    def existing(self) -> Iterator[Ad]:
        """Every ad that is not deleted, paused ones included."""
        return (ad for page in self.changed() for ad in page if not ad.deleted)

    def page(self, after: str, limit: int, owner: str | None, paused: bool | None) -> list[Ad]:
        """The ads whose IDs follow `after`, in that order; of one owner and one status, if given."""
        query = _SELECT.where(_table.c.ad_id > after, ~_table.c.deleted).order_by(_table.c.ad_id).limit(limit)
        if owner is not None:
            query = query.where(_table.c.owner == owner)
        if paused is not None:
            query = query.where(_table.c.paused == paused)
        return _ads(self._database.rows(query))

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

    def upload(self, ads: Sequence[Ad], advertiser: str | None, check: Check, claim: bool) -> int:
        """Replaces ads as an upload does. With `claim`, even an unchanged ad stops following its file."""

        def decide(ad: Ad, stored: Ad | None) -> Ad | None:
            _check_owner(stored, advertiser)
            if stored and stored.same_content(ad) and (stored.source == "upload" or not claim):
                return None
            return _with_content(stored or Ad(ad.ad_id, owner=advertiser), ad, "upload")

        return self._write(ads, decide, check)

    def patch(
        self, patches: Sequence[Patch], advertiser: str | None, check: Check
    ) -> list[Patched | SightrankError]:
        """Applies patches in order, in one transaction. One that is refused does not stop the others."""
        results: list[Patched | SightrankError] = []
        with self._database.change("ads") as (connection, change):
            check(connection)
            stored, patched = _find(connection, (patch.ad_id for patch in patches)), dict[str, Ad]()
            for patch in patches:
                before = patched.get(patch.ad_id) or stored.get(patch.ad_id)
                try:
                    after = patched[patch.ad_id] = _patched(before, patch, advertiser)
                    results.append(Patched(before, after))
                except SightrankError as error:
                    results.append(error.with_traceback(None))
            changed = [ad for ad in patched.values() if ad != stored.get(ad.ad_id)]
            self._store(connection, change, changed, stored)
        return results

    def outdated(self, file_ads: Iterable[Ad]) -> list[Ad]:
        """Those of a file's ads that `refresh` would write. Finding them takes no lock."""
        found = []
        for batch in batched(file_ads):
            stored = self.find(ad.ad_id for ad in batch)
            found += [ad for ad in batch if _from_file(ad, stored.get(ad.ad_id))]
        return found

    def refresh(self, ads: Sequence[Ad]) -> int:
        """Brings ads in line with a spec's file."""
        return self._write(ads, _from_file)

    def refresh_within(self, connection: sa.Connection, change: int, ads: Iterable[Ad]) -> None:
        """Like `refresh`, as part of a change that the caller commits."""
        for batch in batched(ads, 10_000):
            self._decide_and_store(connection, change, batch, _from_file)

    def delete(self, ad_id: str, advertiser: str | None) -> None:
        def decide(ad: Ad, stored: Ad | None) -> Ad:
            return Ad(ad_id, deleted=True, source="upload", owner=_visible(stored, ad_id, advertiser).owner)

        self._write([Ad(ad_id)], decide)

    def _write(self, ads: Sequence[Ad], decide: Decide, check: Check | None = None) -> int:
        with self._database.change("ads") as (connection, change):
            if check:
                check(connection)
            return self._decide_and_store(connection, change, ads, decide)

    def _decide_and_store(
        self, connection: sa.Connection, change: int, ads: Sequence[Ad], decide: Decide
    ) -> int:
        """Runs under the writers' lock, so that nothing changes between reading and writing."""
        offered = {ad.ad_id: ad for ad in ads}
        stored = _find(connection, offered)
        chosen = [new for ad in offered.values() if (new := decide(ad, stored.get(ad.ad_id)))]
        self._store(connection, change, chosen, stored)
        return len(chosen)

    def _store(self, connection: sa.Connection, change: int, ads: list[Ad], stored: dict[str, Ad]) -> None:
        """Writes ads, and keeps the stored versions that they replace."""
        now, past, whole, partly = time.time(), [], [], []
        for ad in sorted(ads, key=attrgetter("ad_id")):  # neighbours share the indexes' pages
            row = _row(ad) | {"change": change, "source": ad.source, "paused": ad.paused}
            if old := stored.get(ad.ad_id):
                past.append(_row(old) | {"image_sha256": old.image_sha256, "replaced": now})
            # SQLite rewrites the index of every column that is given, even with its present value.
            if old and old.image_sha256 == ad.image_sha256:
                partly.append(row)
            else:
                whole.append(row | {"image_sha256": ad.image_sha256, "owner": ad.owner})
        for table, rows in ((schema.past_ads, past), (_table, whole), (_table, partly)):
            self._database.replace(connection, table, rows)


def _with_content(stored: Ad, content: Ad, source: Source) -> Ad:
    """The stored ad with other features and another picture. Its owner and its status stay."""
    return msgspec.structs.replace(
        stored, features=content.features, image_sha256=content.image_sha256, deleted=False, source=source
    )


def _from_file(ad: Ad, stored: Ad | None) -> Ad | None:
    if stored is None:
        return ad
    return _with_content(stored, ad, "file") if follows_file(stored) and not stored.same_content(ad) else None


def _patched(stored: Ad | None, patch: Patch, advertiser: str | None) -> Ad:
    """An ad whose status alone is set goes on following its file."""
    if patch.may_create:
        _check_owner(stored, advertiser)
        ad = stored or Ad(patch.ad_id, source="upload", owner=advertiser)
    else:
        ad = _visible(stored, patch.ad_id, advertiser)
    if patch.features or patch.image_sha256 or ad.deleted:
        features = ad.features | patch.features
        for name in (name for name, value in patch.features.items() if value is None):
            del features[name]
        if len(msgspec.json.encode(features)) > MAX_FEATURES_BYTES:
            raise TooLarge(f"an ad's features may have at most {MAX_FEATURES_BYTES} bytes in all", "features")
        ad = _with_content(ad, Ad(ad.ad_id, features, patch.image_sha256 or ad.image_sha256), "upload")
    return ad if patch.paused is None else msgspec.structs.replace(ad, paused=patch.paused)


def _find(connection: sa.Connection, ad_ids: Iterable[str]) -> dict[str, Ad]:
    return {ad.ad_id: ad for ad in _ads(rows_in(connection, _SELECT, _table.c.ad_id, ad_ids))}


def _row(ad: Ad) -> dict[str, Any]:
    return {"ad_id": ad.ad_id, "change": ad.change, "features": as_json(ad.features), "deleted": ad.deleted}


def _check_owner(stored: Ad | None, advertiser: str | None) -> None:
    if stored and advertiser not in (None, stored.owner):
        raise Forbidden(f"ad ID {stored.ad_id!r} is taken by someone else", "ad_id")


def _visible(ad: Ad | None, ad_id: str, advertiser: str | None) -> Ad:
    """Raises the same error for another advertiser's ad as for one that does not exist."""
    if ad is None or ad.deleted or advertiser not in (None, ad.owner):
        raise NotFound(f"there is no ad {ad_id!r}", "ad_id")
    return ad
