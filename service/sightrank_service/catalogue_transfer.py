"""The catalogue in bulk: `ads import` and `ads export`."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from sightrank.catalogue_file import CatalogueFile
from sightrank.coverage import ModelsChanged, cover, unless_models_changed
from sightrank.errors import Invalid
from sightrank.features.values import token
from sightrank.model_card import model_card, model_cards
from sightrank.progress import progress
from sightrank.storage.ads import Ad
from sightrank.storage.files import replacing
from sightrank.tables.writing import csv_writer
from sightrank.workspace import Workspace

_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"GI": ".gif", b"RI": ".webp"}


@dataclass
class Imported:
    stored: int
    unchanged: int
    bad_rows: int
    faults: list[str]


def import_ads(workspace: Workspace, location: str, advertiser: str | None) -> Imported:
    """Each good row replaces its ad, as an upload would. Run again, it redoes nothing that was finished."""
    live = model_card(workspace)
    spec, columns = live.spec, live.details.ad_columns
    read = {*spec.names("ad"), spec.data.image}
    file = CatalogueFile(workspace, spec, location, required=[column for column in columns if column in read])
    stored = total = 0
    for rows in file.read():
        before = workspace.ads.find(ad.ad_id for ad in rows)
        ads = [
            _with_what_the_file_lacks(ad, before.get(ad.ad_id), file.columns, spec.data.image) for ad in rows
        ]
        while True:
            models = workspace.deployments.current().models
            for card in model_cards(workspace, models):
                cover(workspace, card.spec, card.pins, ads)
            try:
                stored += workspace.ads.upload(ads, advertiser, unless_models_changed(models), claim=False)
                break
            except ModelsChanged:
                continue
        total += len(ads)
    return Imported(stored, total - stored, file.table.bad_rows, file.table.faults())


def _with_what_the_file_lacks(ad: Ad, stored: Ad | None, columns: list[str], image: str | None) -> Ad:
    """A file says nothing of the columns that it does not have, such as a picture that was uploaded."""
    if stored is None:
        return ad
    kept = {name: value for name, value in stored.features.items() if name not in columns}
    return Ad(ad.ad_id, ad.features | kept, ad.image_sha256 if image in columns else stored.image_sha256)


def export_ads(workspace: Workspace, out: Path) -> int:
    """Writes CSV that `import_ads` reads back, with the pictures in a folder beside it."""
    if not out.name.lower().endswith((".csv", ".csv.gz")):
        raise Invalid(f"{out}: ads are exported as .csv or .csv.gz")
    live = model_card(workspace)
    data = live.spec.data
    columns = list(dict.fromkeys([*live.details.ad_columns, *live.spec.names("ad")]))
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
        for ads in workspace.ads.active():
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
