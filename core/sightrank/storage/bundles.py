"""Bundles: immutable folders of graphs and data, each with a manifest of checksums."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from sightrank.errors import Conflict, NotFound
from sightrank.storage import schema
from sightrank.storage.database import Database, as_json
from sightrank.storage.files import Files

Kind = Literal["model", "codebook", "text", "retired"]
"""A `retired` model has no files. It stays listed for a feature that no other model declares."""
FORMATS: dict[str, int] = {"model": 2, "codebook": 1, "text": 1}


class Stamp(NamedTuple):
    """A bundle's ID and creation time. One can be made before publishing, for a file that names them."""

    id: str
    created: float

    @classmethod
    def new(cls, kind: Kind) -> "Stamp":
        now = time.time()
        return cls(f"{kind}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(2)}", now)


class Listing(msgspec.Struct, frozen=True):
    """What the database knows of a bundle, without touching its files."""

    id: str
    kind: Kind
    created: float
    details: dict[str, Any]


class Manifest(Listing, frozen=True):
    format: int
    checksums: dict[str, str]


class DamagedBundle(Conflict):
    reason = "damaged"


class NewerBundle(DamagedBundle):
    reason = "newer_format"


@dataclass(frozen=True)
class Bundle:
    """Files are fetched and verified when asked for, so a scorer never downloads training state."""

    manifest: Manifest
    _files: Files

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def details(self) -> dict[str, Any]:
        return self.manifest.details

    def path(self, name: str) -> Path:
        """A verified local path. A graph's external data, named `NAME.data`, comes along."""
        if (data := f"{name}.data") in self.manifest.checksums:
            self.path(data)
        try:
            path = self._files.local(f"bundles/{self.id}/{name}")
        except NotFound:
            raise DamagedBundle(f"bundle {self.id} is damaged: {name} is missing") from None
        if _checksum(path) != self.manifest.checksums[name]:
            self._files.evict(f"bundles/{self.id}")
            raise DamagedBundle(f"bundle {self.id} is damaged: {name} does not match its checksum")
        return path


class Bundles:
    def __init__(self, database: Database, files: Files) -> None:
        self._database = database
        self._files = files

    def publish(
        self,
        kind: Kind,
        folder: Path,
        details: dict[str, Any],
        fingerprint: str = "",
        stamp: Stamp | None = None,
    ) -> Bundle:
        """Stores a folder. The bundle exists only once its database row does, which is written last."""
        bundle_id, created = stamp or Stamp.new(kind)
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        checksums = {name: _checksum(path) for name, path in paths.items()}
        manifest = msgspec.json.encode(Manifest(bundle_id, kind, created, details, FORMATS[kind], checksums))
        for name, path in paths.items():
            self._files.write(f"bundles/{bundle_id}/{name}", path)
        self._files.write(f"bundles/{bundle_id}/manifest.json", msgspec.json.format(manifest))
        row = {"id": bundle_id, "kind": kind, "fingerprint": fingerprint, "created": created}
        with self._database.change() as (connection, _):
            connection.execute(schema.bundles.insert(), row | {"details": as_json(details)})
        return self.open(bundle_id)

    def open(self, bundle_id: str) -> Bundle:
        try:
            tree = msgspec.json.decode(self._files.read(f"bundles/{bundle_id}/manifest.json"), type=dict)
            newest = FORMATS.get(str(tree.get("kind")), 0)
            if isinstance(version := tree.get("format"), int) and version > newest:
                raise NewerBundle(
                    f"bundle {bundle_id} has format {version}, newer than {newest}; upgrade Sightrank"
                )
            return Bundle(msgspec.convert(tree, Manifest), self._files)
        except (NotFound, msgspec.DecodeError) as error:
            raise DamagedBundle(f"bundle {bundle_id} has an unreadable manifest: {error}") from None

    def listings(self, kind: Kind | None = None, ids: Sequence[str] | None = None) -> list[Listing]:
        """Newest first."""
        table = schema.bundles
        query = sa.select(table).order_by(table.c.created.desc())
        if kind is not None:
            query = query.where(table.c.kind == kind)
        if ids is not None:
            query = query.where(table.c.id.in_(ids))
        rows = self._database.rows(query)
        return [Listing(row.id, row.kind, row.created, msgspec.json.decode(row.details)) for row in rows]

    def ids(self, kind: Kind, fingerprint: str | None = None) -> list[str]:
        """Newest first; with a fingerprint, only bundles made with those settings."""
        table = schema.bundles
        query = sa.select(table.c.id).where(table.c.kind == kind).order_by(table.c.created.desc())
        if fingerprint is not None:
            query = query.where(table.c.fingerprint == fingerprint)
        return self._database.column(query)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
