"""Rows of creatives that share visual IDs, as in the visual-ID paper's Fig. 7."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sightrank.encoders import pictures
from sightrank.errors import SightrankError
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace

_ADS_SEARCHED, _MAX_COMPARED = 5_000, 300
_ROWS, _ROW_LENGTH = 6, 8
_THUMBNAIL_SIZE = 128


class Creative(NamedTuple):
    ad_id: str
    ids: tuple[int, ...]
    jpeg_base64: str


def families(workspace: Workspace, codebook: str, ads: Sequence[Ad]) -> list[list[Creative]]:
    """For each of the commonest first IDs, the pictures that share the most further IDs with one of them."""
    some = ads[:: 1 + len(ads) // _ADS_SEARCHED]
    ad_ids = {ad.image_sha256: ad.ad_id for ad in some if ad.image_sha256 and not ad.deleted}
    found, by_first = workspace.encodings.find(codebook, ad_ids), defaultdict(list)
    for sha256 in sorted(found):
        by_first[found[sha256].ids[0]].append(sha256)
    rows = []
    for hashes in sorted(by_first.values(), key=len, reverse=True)[:_ROWS]:
        ids = np.array([found[sha256].ids for sha256 in hashes[:_MAX_COMPARED]])
        shared = (ids[:, None] == ids).sum(2)
        centre = np.sort(shared)[:, -_ROW_LENGTH:].sum(1).argmax()
        nearest = [hashes[place] for place in np.argsort(-shared[centre], kind="stable")[:_ROW_LENGTH]]
        rows.append([Creative(ad_ids[key], found[key].ids, _thumbnail(workspace, key)) for key in nearest])
    return [row for row in rows if len(row) > 1]


def _thumbnail(workspace: Workspace, sha256: str) -> str:
    """A picture that has gone missing must not cost a finished training."""
    try:
        jpeg = pictures.thumbnail(workspace.creatives.read(sha256), _THUMBNAIL_SIZE)
    except SightrankError:
        return ""
    return base64.b64encode(jpeg).decode()
