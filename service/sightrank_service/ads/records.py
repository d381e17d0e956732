"""Ads' records: what is stored of each ad, with how it is doing."""

from collections.abc import Callable, Sequence

from sightrank.api import AdPage, AdRecord, AdStatus
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.uploads import shown_codebook
from sightrank_service.runtime.change_feed import ChangeFeed


class Records:
    """Every method waits on the database."""

    def __init__(
        self, workspace: Workspace, feed: ChangeFeed, corrections_of: Callable[[Sequence[Ad]], list[float]]
    ) -> None:
        self._workspace, self._feed, self._corrections_of = workspace, feed, corrections_of

    def get(self, ad_id: str, advertiser: str | None) -> AdRecord:
        return self.of([self._workspace.ads.get(ad_id, advertiser)])[0]

    def page(
        self, advertiser: str | None, owner: str | None, status: AdStatus | None, after: str, limit: int
    ) -> AdPage:
        """A page of the ads that `advertiser` may see. `owner` and `status` are filters."""
        if advertiser is not None and owner not in (None, advertiser):
            return AdPage([], None)
        paused = None if status is None else status == "paused"
        ads = self._workspace.ads.page(after, limit + 1, advertiser or owner, paused)
        return AdPage(self.of(ads[:limit]), ads[limit - 1].ad_id if len(ads) > limit else None)

    def of(self, ads: Sequence[Ad]) -> list[AdRecord]:
        workspace, codebook = self._workspace, shown_codebook(self._feed.config)
        pictures = [ad.image_sha256 for ad in ads if ad.image_sha256]
        encodings = workspace.encodings.find(codebook, pictures) if codebook and pictures else {}
        counts = workspace.ad_counts.find(ad.ad_id for ad in ads)
        shown = [ad for ad in ads if ad.ad_id in counts]
        factors = self._corrections_of(shown) if shown else []
        corrections = {ad.ad_id: factor for ad, factor in zip(shown, factors, strict=True)}

        def record(ad: Ad) -> AdRecord:
            encoding = encodings.get(ad.image_sha256 or "")
            impressions, clicks = counts.get(ad.ad_id, (0, 0))
            return AdRecord(
                ad_id=ad.ad_id,
                visual_ids=list(encoding.ids) if encoding else None,
                codebook=codebook if encoding else None,
                image_sha256=ad.image_sha256,
                features=ad.features,
                status="paused" if ad.paused else "active",
                advertiser=ad.owner,
                impressions=impressions,
                clicks=clicks,
                correction=corrections.get(ad.ad_id, 1.0),
            )

        return [*map(record, ads)]
