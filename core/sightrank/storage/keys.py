"""API keys. Only their hashes are stored, and a fast hash is enough because keys are long and random."""

import secrets
import time
from typing import Literal

import msgspec
import sqlalchemy as sa

from sightrank.errors import Invalid, NotFound
from sightrank.storage import schema
from sightrank.storage.database import Database
from sightrank.storage.encodings import content_hash

Scope = Literal["score", "upload", "admin"]


class Key(msgspec.Struct, frozen=True):
    id: str
    scope: Scope
    advertiser: str | None
    created: float
    revoked: bool


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, scope: Scope, advertiser: str | None = None) -> tuple[Key, str]:
        """Returns the key's record and its secret, which cannot be had again."""
        if advertiser is not None and (scope != "upload" or not advertiser.strip()):
            raise Invalid("--advertiser needs a name and --scope upload: other scopes reach every ad")
        key = Key(secrets.token_hex(4), scope, advertiser, time.time(), revoked=False)
        secret = f"sr_{key.id}_{secrets.token_hex(24)}"
        with self._database.change() as (connection, _):
            row = msgspec.structs.asdict(key) | {"sha256": content_hash(secret.encode())}
            connection.execute(schema.keys.insert(), row)
        return key, secret

    def by_hash(self) -> dict[str, Key]:
        table = schema.keys
        query = sa.select(table.c.sha256, *(table.c[name] for name in Key.__struct_fields__))
        return {row[0]: Key(*row[1:]) for row in self._database.rows(query.order_by(table.c.created))}

    def revoke(self, id_or_secret: str) -> None:
        table = schema.keys
        wanted = (table.c.id == id_or_secret) | (table.c.sha256 == content_hash(id_or_secret.encode()))
        with self._database.change() as (connection, _):
            if not connection.execute(table.update().where(wanted).values(revoked=True)).rowcount:
                raise NotFound("there is no such key; `sightrank keys list` shows their IDs")
