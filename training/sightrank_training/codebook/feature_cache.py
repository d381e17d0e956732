"""Frozen backbones' features on this machine's disk, so that a second run need not compute them."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from sightrank.arrays import Array
from sightrank.encoders.pictures import PREPARATION_VERSION
from sightrank.errors import Unavailable

_CREATE = "CREATE TABLE IF NOT EXISTS features (sha256 TEXT PRIMARY KEY, floats BLOB)"


class FeatureCache:
    def __init__(self, folder: Path, backbone_checksum: str) -> None:
        self._path = folder / "features" / f"{backbone_checksum[:32]}-{PREPARATION_VERSION}.db"

    def missing(self, hashes: Sequence[str]) -> list[str]:
        with self._connect() as connection:
            query = "SELECT 1 FROM features WHERE sha256 = ?"
            return [sha256 for sha256 in hashes if not connection.execute(query, [sha256]).fetchone()]

    def put(self, features: Mapping[str, Array]) -> None:
        rows = [(sha256, row.astype("<f4").tobytes()) for sha256, row in features.items()]
        with self._connect() as connection:
            connection.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)

    def read(self, hashes: Sequence[str]) -> Array:
        """[B, F], for one or more hashes that are all present."""
        floats = bytearray()
        with self._connect() as connection:
            for sha256 in hashes:
                [row] = connection.execute("SELECT floats FROM features WHERE sha256 = ?", [sha256])
                floats += row[0]
        return np.frombuffer(floats, "<f4").reshape(len(hashes), -1)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
                connection.execute(_CREATE)
                yield connection
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(f"the cache {self._path} failed: {error}. It is safe to delete.") from error
