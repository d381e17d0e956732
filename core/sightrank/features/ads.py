"""Encodes ads: their features, and what the model's encoders made of their pictures and sentences."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.errors import Invalid
from sightrank.features.feature_map import FeatureMap
from sightrank.features.types import Lookups, Sentence
from sightrank.features.vocabulary import Vocabulary, token
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import Encoding, Encodings, content_hash

PICTURE_DIGITS = 12
"""This much of a picture's hash tells an ad's creatives apart."""


class EncoderVersions(msgspec.Struct, frozen=True):
    """The encoder bundles that a model was trained with, and the sizes of what they give."""

    codebook: str | None = None
    visual_ids: int = 0
    picture_width: int = 0
    text_encoder: str | None = None
    sentence_width: int = 0
    sentence_components: int = 48
    """How many of a sentence's principal components the model reads. Format 1 models read 48."""

    @property
    def bundles(self) -> list[str]:
        return [name for name in (self.codebook, self.text_encoder) if name]


def text_of(ad: Ad, name: str) -> str:
    return str(Sentence.parse_stored(ad.features.get(name)) or "")


def creative_token(ad: Ad) -> str:
    """What a model learns an ad under. It includes the picture, so a replaced creative starts as a new ad."""
    return f"{ad.ad_id}\0{ad.image_sha256[:PICTURE_DIGITS]}" if ad.image_sha256 else ad.ad_id


def known_token(ad: Ad, ids: Vocabulary) -> str:
    """Falls back on the plain ID, for a model that learnt the ad without knowing its picture."""
    return creative if (creative := creative_token(ad)) in ids.rows else ad.ad_id


def trained_row(ad: Ad, ids: Vocabulary) -> int:
    """The embedding row that a model learnt for an ad, or 0 if the ad is new to it."""
    return ids.rows.get(token(known_token(ad, ids)), 0)


def adopt_creatives(ids: Vocabulary, ads: Sequence[Ad]) -> None:
    """Moves what was learnt under a plain ID to the first creative that the ad is seen with."""
    plain = {ad.ad_id for ad in ads if not ad.image_sha256}
    for ad in ads:
        if ad.ad_id in ids.rows and ad.ad_id not in plain and creative_token(ad) not in ids.rows:
            ids.rows[creative_token(ad)] = ids.rows.pop(ad.ad_id)


def encode_ads(
    feature_map: FeatureMap, encoders: EncoderVersions, ads: Sequence[Ad], encodings: Encodings
) -> Arrays:
    def text_vectors(texts: list[str]) -> Array:
        hashes = [text and content_hash(text) for text in texts]
        found = encodings.find(str(encoders.text_encoder), filter(None, hashes))
        return _vectors([*map(found.get, hashes)], encoders.sentence_width)

    schema, lookups = feature_map.schema, Lookups(text_vectors=text_vectors)
    ids = feature_map.vocabularies[schema.data.ad_id]
    records = [ad.features | {schema.data.ad_id: known_token(ad, ids)} for ad in ads]
    try:
        arrays = feature_map.encode("ad", records, lookups)
    except Invalid:
        kinds = {name: feature.kind for name, feature in schema.inputs.items()}
        records = [{name: kind.parse_stored(r.get(name)) for name, kind in kinds.items()} for r in records]
        arrays = feature_map.encode("ad", records, lookups)
    if encoders.codebook:
        found = encodings.find(encoders.codebook, (ad.image_sha256 for ad in ads if ad.image_sha256))
        arrays |= picture_arrays(ads, found, encoders.visual_ids, encoders.picture_width)
    return arrays


def picture_arrays(ads: Sequence[Ad], by_hash: Mapping[str, Encoding], ids: int, width: int) -> Arrays:
    """An ad without a picture gets zeros, so visual IDs count from one."""
    found = [by_hash.get(ad.image_sha256 or "") for ad in ads]
    visual_ids = np.array([each.ids if each else (-1,) * ids for each in found], np.int32) + 1
    return {"picture_vectors": _vectors(found, width)} | ({"visual_ids": visual_ids} if ids else {})


def _vectors(encodings: list[Encoding | None], width: int) -> Array:
    floats = bytearray().join(each.floats if each else bytes(4 * width) for each in encodings)
    return np.frombuffer(floats, "<f4").reshape(-1, width)
