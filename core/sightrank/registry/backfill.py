"""Keeps every ad encoded for every model that may score it."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import sqlalchemy as sa

from sightrank.encoders.bulk import encode_missing
from sightrank.errors import Unavailable
from sightrank.features.ads import EncoderVersions, sentence
from sightrank.progress import note
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.storage.deployments import read_deployment
from sightrank.storage.encodings import content_hash
from sightrank.storage.workspace import Workspace

Contents = dict[str, dict[str, Callable[[], bytes | str]]]
"""For each encoder, a way to load each piece of content, by its hash."""


class ModelsChanged(Unavailable):
    """A promotion began after an upload chose its encoders."""


def contents(
    read: Callable[[str], bytes], spec: Spec | None, encoders: EncoderVersions, ads: Iterable[Ad]
) -> Contents:
    found: Contents = {encoder: {} for encoder in (encoders.codebook, encoders.text_encoder) if encoder}
    names = spec.names(type="sentence") if spec else []
    for ad in ads if found else ():
        if encoders.codebook and ad.image_sha256:
            found[encoders.codebook][ad.image_sha256] = partial(read, ad.image_sha256)
        for name in names:
            if encoders.text_encoder and (text := sentence(ad, name)):
                found[encoders.text_encoder][content_hash(text)] = partial(str, text)
    return found


def backfill(workspace: Workspace, spec: Spec | None, encoders: EncoderVersions, ads: Iterable[Ad]) -> None:
    """Encodes whatever these ads still lack. It can be interrupted, and run again."""
    for encoder, wanted in contents(workspace.creatives.read, spec, encoders, ads).items():
        failures = list(encode_missing(workspace, encoder, wanted).values())
        if outage := next((error for error in failures if isinstance(error, Unavailable)), None):
            raise outage
        if failures:
            note(f"{len(failures)} creatives could not be encoded, and count as missing: {failures[0]}")


def unless_models_changed(covered: Collection[str]) -> Callable[[sa.Connection], None]:
    """A check to run under the writers' lock.

    A promotion stages its model and then covers the catalogue, so an upload that commits earlier is
    covered by the promotion, and one that commits later fails this check and encodes again.
    """

    def check(connection: sa.Connection) -> None:
        if not set(read_deployment(connection).models) <= set(covered):
            raise ModelsChanged("the models changed during the upload; send it again")

    return check
