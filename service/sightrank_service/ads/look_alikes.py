"""Finds ads that look like a given one, by their visual IDs."""

from sightrank.api import LookAlike, LookAlikes
from sightrank.errors import Conflict
from sightrank.storage.workspace import Workspace

_MAX_COMPARED = 5_000


def look_alikes(
    workspace: Workspace, codebook: str | None, ad_id: str, advertiser: str | None, limit: int
) -> LookAlikes:
    """Ads with the same first ID are searched first, and others if those are too few. Nearest first."""
    ad = workspace.ads.get(ad_id, advertiser)
    if codebook is None:
        raise Conflict("no deployed model reads pictures, so ads have no visual IDs")
    if not (own := workspace.encodings.of(codebook, ad.image_sha256)):
        return LookAlikes(ad_id, [])
    others = workspace.encodings.of_ads(codebook, advertiser, own.ids[0], _MAX_COMPARED) if own.ids else {}
    if len(others) <= limit:
        others |= workspace.encodings.of_ads(codebook, advertiser, None, _MAX_COMPARED)
    vector, found = own.vector, []
    for other_id, other in others.items():
        shared = sum(map(int.__eq__, own.ids, other.ids))
        if other_id != ad_id and (shared or not own.ids):
            found.append(LookAlike(other_id, list(other.ids), shared, round(float(vector @ other.vector), 5)))
    return LookAlikes(ad_id, sorted(found, key=lambda item: (-item.similarity, item.ad_id))[:limit])
