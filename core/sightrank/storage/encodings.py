"""What each encoder made of each picture or text, by content hash. Entries never change."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
import numpy as np
import sqlalchemy as sa

from sightrank.arrays import Array
from sightrank.clock import DAY
from sightrank.parallel import batched
from sightrank.storage import schema
from sightrank.storage.cache import Cache
from sightrank.storage.database import Database, rows_in

_CACHE_SECONDS = 30 * DAY


class Encoding(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A vector, and for a picture the visual IDs that quantize it."""

    ids: tuple[int, ...]
    floats: bytes

    @classmethod
    def of(cls, ids: Iterable[int], vector: Array) -> "Encoding":
        return cls(tuple(map(int, ids)), vector.astype("<f4").tobytes())

    @property
    def vector(self) -> Array:
        return np.frombuffer(self.floats, "<f4")


_decode = msgspec.msgpack.Decoder(Encoding).decode


def content_hash(content: bytes | str) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


class Encodings:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    def find(self, encoder: str, hashes: Iterable[str]) -> dict[str, Encoding]:
        table = schema.encodings
        query = sa.select(table.c.sha256, table.c.encoding).where(table.c.encoder == encoder)
        with self._database.connect() as connection:
            return {
                key: _decode(packed) for key, packed in rows_in(connection, query, table.c.sha256, hashes)
            }

    def of(self, encoder: str | None, sha256: str | None) -> Encoding | None:
        return self.find(encoder, [sha256]).get(sha256) if encoder and sha256 else None

    def of_ads(
        self, codebook: str, owner: str | None, first_id: int | None, limit: int
    ) -> dict[str, Encoding]:
        """The encodings of ads' pictures, by ad; of one owner's and one first visual ID, if given."""
        table, ads = schema.encodings, schema.ads
        query = sa.select(ads.c.ad_id, table.c.encoding).where(ads.c.image_sha256 == table.c.sha256)
        query = query.where(table.c.encoder == codebook, ~ads.c.deleted).limit(limit)
        if owner is not None:
            query = query.where(ads.c.owner == owner)
        if first_id is not None:
            query = query.where(table.c.first_id == first_id)
        return {ad_id: _decode(packed) for ad_id, packed in self._database.rows(query)}

    def cached(self, encoder: str, hashes: Sequence[str]) -> dict[str, Encoding]:
        """Like `find`, from Redis alone."""
        found, entries = {}, self._cache.get_many([_cache_key(encoder, sha256) for sha256 in hashes])
        for sha256, packed in zip(hashes, entries, strict=True):
            with suppress(msgspec.DecodeError):
                found[sha256] = _decode(packed or b"")
        return found

    def put(self, encoder: str, encodings: Mapping[str, Encoding]) -> None:
        """Keeps the first encoding stored for a hash, so that a picture's visual IDs never change."""
        for batch in batched(encodings.items()):
            packed = {sha256: msgspec.msgpack.encode(encoding) for sha256, encoding in batch}
            rows = [
                {"encoder": encoder, "sha256": key, "first_id": (e.ids or [None])[0], "encoding": packed[key]}
                for key, e in batch
            ]
            with self._database.connect() as connection:
                connection.execute(self._database.upsert(schema.encodings).on_conflict_do_nothing(), rows)
            self._cache.put({_cache_key(encoder, key): each for key, each in packed.items()}, _CACHE_SECONDS)


def _cache_key(encoder: str, sha256: str) -> str:
    return f"encoding:1:{encoder}:{sha256}"
