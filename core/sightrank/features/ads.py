"""Encodes ads: their features, plus what the model's encoders made of their pictures and sentences.

ad_visual_ids  [A, K]     each visual ID plus one, and 0 without a picture
ad_picture     [A, D]     zero without a picture
ad_sentences   [A, F, D]  zero without text
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from sightrank.arrays import Arrays
from sightrank.errors import Invalid
from sightrank.features.feature_map import FeatureMap, lenient
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import Encodings, content_hash


class EncoderVersions(msgspec.Struct, frozen=True):
    """The encoders that a model was trained with, and the shapes of what they give."""

    codebook: str | None = None
    visual_ids: int = 0
    picture_width: int = 0
    text_encoder: str | None = None
    sentence_width: int = 0


def sentence(ad: Ad, name: str) -> str:
    return str(lenient("sentence", ad.features.get(name)) or "")


def encode_ads(
    feature_map: FeatureMap, encoders: EncoderVersions, ads: Sequence[Ad], encodings: Encodings
) -> Arrays:
    spec = feature_map.spec
    records = [ad.features | {spec.data.ad_id: ad.ad_id} for ad in ads]
    try:
        arrays = feature_map.encode("ad", records)
    except Invalid:
        types = {name: feature.type for name, feature in spec.inputs.items()}
        arrays = feature_map.encode(
            "ad", [{n: lenient(t, r.get(n)) for n, t in types.items()} for r in records]
        )
    if encoders.codebook:
        found = encodings.find(encoders.codebook, (ad.image_sha256 for ad in ads if ad.image_sha256))
        ids = np.zeros((len(ads), encoders.visual_ids), np.int32)
        arrays["ad_picture"] = pictures = np.zeros((len(ads), encoders.picture_width), np.float32)
        for row, ad in enumerate(ads):
            if encoding := found.get(ad.image_sha256 or ""):
                ids[row], pictures[row] = [code + 1 for code in encoding.ids], encoding.vector
        if encoders.visual_ids:
            arrays["ad_visual_ids"] = ids
    if encoders.text_encoder:
        names = spec.names(type="sentence")
        hashes = [content_hash(sentence(ad, name)) for ad in ads for name in names]
        found = encodings.find(encoders.text_encoder, set(hashes) - {content_hash("")})
        vectors = np.zeros((len(hashes), encoders.sentence_width), np.float32)
        for row, sha256 in enumerate(hashes):
            if encoding := found.get(sha256):
                vectors[row] = encoding.vector
        arrays["ad_sentences"] = vectors.reshape(len(ads), len(names), encoders.sentence_width)
    return arrays
