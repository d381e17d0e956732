"""Tells what `sightrank demo` left in a workspace, so that none of it shapes a real model."""

from collections.abc import Iterable
from pathlib import Path

from sightrank.features.schema import Schema
from sightrank.registry.promotion import merged_catalogue
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import content_hash
from sightrank.storage.workspace import Workspace


def demo_folder(workspace: Workspace) -> Path:
    return workspace.folder / "demo"


def is_demo(workspace: Workspace, schema: Schema) -> bool:
    """Whether a spec or a model has the demo's ads."""
    return (
        bool(schema.data.ads)
        and Path(str(schema.data.ads)).resolve().parent == demo_folder(workspace).resolve()
    )


def training_catalogue(workspace: Workspace, schema: Schema, file_ads: Iterable[Ad]) -> dict[str, Ad]:
    """The catalogue as it will be with these ads. For a real model, the demo's ads are left out."""
    catalogue = merged_catalogue(workspace, file_ads := list(file_ads))
    if is_demo(workspace, schema):
        return catalogue
    drawn = {content_hash(path.read_bytes()) for path in demo_folder(workspace).rglob("*.png")}
    listed = {ad.ad_id for ad in file_ads}
    return {key: ad for key, ad in catalogue.items() if ad.image_sha256 not in drawn or key in listed}
