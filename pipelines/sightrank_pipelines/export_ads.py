"""`ads export`: writes the catalogue as a file that `ads import` reads."""

from pathlib import Path

import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.features.vocabulary import token
from sightrank.parallel import batched
from sightrank.progress import progress
from sightrank.registry.model_card import model_card
from sightrank.storage.ads import Ad
from sightrank.storage.files import replacing
from sightrank.storage.workspace import Workspace
from sightrank.tables.writing import csv_writer

_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"GI": ".gif", b"RI": ".webp"}


def export_ads(workspace: Workspace, out: Path) -> int:
    """Writes CSV that `import_ads` reads back, with the pictures in a folder beside it."""
    if not out.name.lower().endswith((".csv", ".csv.gz")):
        raise Invalid(f"{out}: ads are exported as .csv or .csv.gz")
    live = model_card(workspace)
    data = live.schema.data
    columns = list(dict.fromkeys([*live.details.ad_columns, *live.schema.names("ad")]))
    folder, total = f"{out.name.partition('.')[0]}-pictures", 0

    def cell(ad: Ad, column: str) -> str | None:
        if column == data.ad_id:
            return ad.ad_id
        if column == data.image:
            return ad.image_sha256 and _export_picture(workspace, ad.image_sha256, out.parent, folder)
        value = ad.features.get(column)
        if isinstance(value, list):
            return "|".join(map(token, value))
        return value if value is None or isinstance(value, str) else token(value)

    with csv_writer(out, columns) as append, progress("Exporting ads", workspace.ads.count()) as advance:
        for ads in batched(workspace.ads.existing(), 4_000):
            append([pa.array([cell(ad, column) for ad in ads], pa.string()) for column in columns])
            total += len(ads)
            advance(len(ads))
    return total


def _export_picture(workspace: Workspace, sha256: str, parent: Path, folder: str) -> str:
    picture = workspace.creatives.read(sha256)
    name = f"{folder}/{sha256}{_SUFFIXES.get(picture[:2], '')}"
    if not (parent / name).exists():
        with replacing(parent / name) as scratch:
            scratch.write_bytes(picture)
    return name
