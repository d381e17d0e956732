"""Promotion and rollback, and what they do to the catalogue."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import msgspec

from sightrank.errors import Conflict, Invalid
from sightrank.parallel import batched
from sightrank.registry.backfill import backfill
from sightrank.registry.model_card import FILE_ADS, ModelCard, model_card
from sightrank.storage.ads import Ad, follows_file
from sightrank.storage.bundles import Bundle
from sightrank.storage.workspace import Workspace


def write_file_ads(path: Path, ads: Iterable[Ad]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.writelines(map(msgspec.json.Encoder().encode_lines, batched(ads)))


def read_file_ads(bundle: Bundle) -> Iterator[Ad]:
    """The ads that the spec's files described when this model was trained."""
    with bundle.path(FILE_ADS).open("rb") as file:
        yield from map(msgspec.json.Decoder(Ad).decode, file)


def merged_catalogue(workspace: Workspace, file_ads: Iterable[Ad]) -> dict[str, Ad]:
    """The catalogue as it will be once these ads are promoted. It includes deleted ads, which are empty."""
    ads = {ad.ad_id: ad for page in workspace.ads.changed() for ad in page}
    ads.update((ad.ad_id, ad) for ad in file_ads if follows_file(ads.get(ad.ad_id)))
    return ads


def promote(workspace: Workspace, model_id: str, share: float = 1.0) -> None:
    """Makes a model live or, with a share under 1, a canary. A canary leaves the catalogue as it is."""
    if not 0 < share <= 1:
        raise Invalid("--share must be above 0 and at most 1")
    if share < 1 and workspace.deployments.current().live in (None, model_id):
        raise Conflict("a canary needs another model to be live")
    _switch(workspace, model_card(workspace, model_id), share)


def rollback(workspace: Workspace) -> str:
    """Ends the canary or, without one, returns to the previous model. Returns the live model's ID."""
    current = workspace.deployments.current()
    if current.live and current.canary:
        workspace.deployments.end_canary()
        return current.live
    if current.previous is None:
        raise Conflict("there is no earlier model to roll back to")
    _switch(workspace, model_card(workspace, current.previous), 1.0, rolling_back=current.live)
    return current.previous


def _switch(workspace: Workspace, card: ModelCard, share: float, rolling_back: str | None = None) -> None:
    bundle = workspace.bundles.open(card.id)
    for name in bundle.manifest.checksums:
        if not name.startswith("training/"):
            bundle.path(name)
    file_ads = list(read_file_ads(bundle)) if share == 1 else []
    workspace.deployments.stage(card.id)
    backfill(workspace, card.schema, card.encoders, chain(file_ads, workspace.ads.active()))
    if file_ads and (live := workspace.deployments.current().live) and not rolling_back:
        # The live model scores the refreshed ads until every scorer has loaded the new one.
        outgoing = model_card(workspace, live)
        backfill(workspace, outgoing.schema, outgoing.encoders, file_ads)
    for batch in batched(file_ads, 10_000):
        workspace.ads.refresh(batch)
    workspace.deployments.switch(card.id, share, rolling_back)
