"""Backfill: encoding ads' pictures and texts for a model that does not have them yet."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import sqlalchemy as sa

from sightrank.encoders.bulk import encode_missing
from sightrank.errors import Unavailable
from sightrank.features.ads import EncoderVersions, text_of
from sightrank.features.schema import Schema
from sightrank.progress import note
from sightrank.storage.ads import Ad
from sightrank.storage.deployments import read_deployment
from sightrank.storage.encodings import content_hash
from sightrank.storage.workspace import Workspace

Contents = dict[str, dict[str, Callable[[], bytes | str]]]
"""For each encoder, a way to load each piece of content, by its hash."""


class ModelsChanged(Unavailable):
    """A promotion began after an upload chose its encoders."""


def contents(
    read: Callable[[str], bytes], schema: Schema | None, encoders: EncoderVersions, ads: Iterable[Ad]
) -> Contents:
    """The pictures and texts of these ads that the encoders must encode."""
    found: Contents = {encoder: {} for encoder in encoders.bundles}
    names = schema.names(type="sentence") if schema else []
    for ad in ads if found else ():
        if encoders.codebook and ad.image_sha256:
            found[encoders.codebook][ad.image_sha256] = partial(read, ad.image_sha256)
        for name in names:
            if encoders.text_encoder and (text := text_of(ad, name)):
                found[encoders.text_encoder][content_hash(text)] = partial(str, text)
    return found


def backfill(
    workspace: Workspace, schema: Schema | None, encoders: EncoderVersions, ads: Iterable[Ad]
) -> None:
    """Encodes whatever these ads still lack. It can be interrupted and run again."""
    for encoder, wanted in contents(workspace.creatives.read, schema, encoders, ads).items():
        failures = list(encode_missing(workspace, encoder, wanted).values())
        if outage := next((error for error in failures if isinstance(error, Unavailable)), None):
            raise outage
        if failures:
            note(f"{len(failures)} creatives could not be encoded, and count as missing: {failures[0]}")


def unless_models_changed(backfilled: Collection[str]) -> Callable[[sa.Connection], None]:
    """A check for an upload to run under the writers' lock, so that no ad misses a backfill.

    A promotion stages its model and then backfills the catalogue. An upload that commits before that is
    backfilled, and one that commits after it fails this check and encodes again.
    """

    def check(connection: sa.Connection) -> None:
        if not set(read_deployment(connection).models) <= set(backfilled):
            raise ModelsChanged("the models changed during the upload; send it again")

    return check
