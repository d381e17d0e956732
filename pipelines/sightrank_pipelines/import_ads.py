"""`ads import`: adds or replaces ads from a file."""

from dataclasses import dataclass
from difflib import get_close_matches

from sightrank.errors import Invalid
from sightrank.registry.backfill import ModelsChanged, backfill, unless_models_changed
from sightrank.registry.model_card import model_card, model_cards
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank.tables.sources import spelling
from sightrank.tables.table import Table
from sightrank_pipelines.ads_file import AdsFile

_MISSPELLING = 0.8
"""How alike two names must be, from 0 to 1, for one to be taken for a slip of the other."""


@dataclass
class Imported:
    stored: int
    unchanged: int
    bad_rows: int
    faults: list[str]


def import_ads(workspace: Workspace, location: str, advertiser: str | None) -> Imported:
    """Each good row replaces its ad, as an upload would. Run again, it redoes nothing that was finished."""
    live = model_card(workspace)
    schema, columns = live.schema, live.details.ad_columns
    file = AdsFile(workspace, schema, location, _present(location, schema.data.ad_id, columns))
    stored = total = 0
    for rows in file.read():
        before = workspace.ads.find(ad.ad_id for ad in rows)
        ads = [_merged(ad, before.get(ad.ad_id), file.columns, schema.data.image) for ad in rows]
        while True:
            models = workspace.deployments.current().models
            for card in model_cards(workspace, models):
                backfill(workspace, card.schema, card.encoders, ads)
            try:
                stored += workspace.ads.upload(ads, advertiser, unless_models_changed(models), claim=False)
                break
            except ModelsChanged:
                continue
        total += len(ads)
    return Imported(stored, total - stored, file.table.bad_rows, file.table.faults())


def _present(location: str, ad_id: str, known: list[str]) -> list[str]:
    """The catalogue's columns that a file has. A misspelt one is refused, or its values would go unread."""
    table = Table(location, [ad_id])
    absent = {spelling(column): column for column in known if not table.has(column)}
    for column in table.columns:
        is_new = spelling(column) not in map(spelling, known)
        if is_new and (close := get_close_matches(spelling(column), absent, 1, _MISSPELLING)):
            raise Invalid(f"{location}: no ad has a column {column!r}; did you mean {absent[close[0]]!r}?")
    return [column for column in known if table.has(column)]


def _merged(ad: Ad, stored: Ad | None, columns: list[str], image: str | None) -> Ad:
    """The file's ad, plus the stored ad's values for the columns that the file does not have."""
    if stored is None:
        return ad
    kept = {name: value for name, value in stored.features.items() if name not in columns}
    return Ad(ad.ad_id, ad.features | kept, ad.image_sha256 if image in columns else stored.image_sha256)
