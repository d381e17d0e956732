"""Promotion and rollback, and what they do to the catalogue."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from sightrank.errors import Conflict, Invalid
from sightrank.parallel import batched
from sightrank.progress import note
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
    """Makes a model live or, with a share under 1, a canary.

    A canary outlasts the live model's warm starts, so that nightly training does not cut its test short.
    """
    if not 0 < share <= 1:
        raise Invalid("--share must be above 0 and at most 1")
    card, before = model_card(workspace, model_id), workspace.deployments.current()
    if share < 1 and before.live in (None, model_id):
        raise Conflict("a canary needs another model to be live")
    rival = before.canary if before.canary != model_id else None
    stays = share == 1 and rival is not None and card.details.training.parent == before.live
    _switch(workspace, card, share, kept_canary=rival if stays else None)
    if stays:
        note(f"The canary {rival} goes on, now against {model_id}; `sightrank models rollback` ends it")
    elif rival:
        note(f"The canary {rival} has ended")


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


def _switch(
    workspace: Workspace,
    card: ModelCard,
    share: float,
    rolling_back: str | None = None,
    kept_canary: str | None = None,
) -> None:
    """Encodes what the model needs, and then switches to it and stores its file's ads, in one transaction."""
    bundle, outgoing = workspace.bundles.open(card.id), workspace.deployments.current().live
    for name in bundle.manifest.checksums:
        if not name.startswith("training/"):
            bundle.path(name)
    ads = {ad.ad_id: ad for ad in read_file_ads(bundle)} if share == 1 else {}
    if canary := kept_canary if share == 1 else card.id:
        live = card if share == 1 else model_card(workspace, outgoing)
        ads |= _for_canary(workspace, canary, live, ads)
    workspace.deployments.stage(card.id)
    backfill(workspace, card.schema, card.encoders, chain(ads.values(), workspace.ads.existing()))
    # The outgoing model scores these ads too, until every scorer has loaded the new one.
    for other in filter(None, () if rolling_back else (outgoing, kept_canary)):
        beside = model_card(workspace, other)
        backfill(workspace, beside.schema, beside.encoders, ads.values())
    refresh = partial(workspace.ads.refresh_within, ads=workspace.ads.outdated(ads.values()))
    workspace.deployments.switch(card.id, share, rolling_back, kept_canary is not None, along=refresh)


def _for_canary(workspace: Workspace, canary: str, live: ModelCard, due: Mapping[str, Ad]) -> dict[str, Ad]:
    """The canary's file of ads, except for what the live model reads of the ads that it has, or is `due`."""
    read, ads = live.schema.names("ad"), {}
    for batch in batched(read_file_ads(workspace.bundles.open(canary))):
        stored = workspace.ads.find(ad.ad_id for ad in batch)
        for ad in batch:
            if old := due.get(ad.ad_id) or stored.get(ad.ad_id):
                features = old.features | {name: v for name, v in ad.features.items() if name not in read}
                picture = old.image_sha256 or (None if live.encoders.codebook else ad.image_sha256)
                ad = Ad(ad.ad_id, features, picture)
            ads[ad.ad_id] = ad
    return ads
