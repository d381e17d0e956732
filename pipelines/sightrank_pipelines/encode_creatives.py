"""`codebook encode`: gives stored creatives the visual IDs that they lack."""

from sightrank.errors import Conflict
from sightrank.features.ads import EncoderVersions
from sightrank.registry.backfill import backfill
from sightrank.registry.model_card import model_cards
from sightrank.storage.workspace import Workspace


def encode_creatives(workspace: Workspace) -> str:
    """Backfills every ad for the deployed models and for the newest codebook, whose ID it returns."""
    for card in model_cards(workspace, workspace.deployments.current().models):
        backfill(workspace, card.schema, card.encoders, workspace.ads.existing())
    if not (codebooks := workspace.bundles.ids("codebook")):
        raise Conflict("there is no codebook yet; run `sightrank codebook train`")
    backfill(workspace, None, EncoderVersions(codebook=codebooks[0]), workspace.ads.existing())
    return codebooks[0]
