"""A log, read once and kept on disk as encoded blocks, so that memory grows only with the vocabulary.

Beside its features' tensors, a block holds for each row: `ad` (an index into `Dataset.ads`), its `Labels`,
`rate` (the share of non-clicks kept), `time`, `order` (its row number), `position` (one more than the logged
one, or 0) and `draw` (uniform).
"""

import math
from collections.abc import Mapping
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from sightrank.arrays import Array, Arrays
from sightrank.errors import Invalid
from sightrank.features.ads import EncoderVersions, creative_token, encode_ads
from sightrank.features.feature_map import FeatureMap
from sightrank.features.types import Lookups, distinct
from sightrank.features.vocabulary import GrowingVocabulary, Vocabulary, token
from sightrank.parallel import batched
from sightrank.progress import note, progress
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import Encodings
from sightrank.storage.users import Erasures
from sightrank.tables.cells import Kind
from sightrank.tables.labels import label_kinds, position_column, read_labels, with_impressions
from sightrank.tables.logs import IMAGE_HASH, LoggedAd, log_kinds, logged_ads, sampling_rate
from sightrank.tables.table import Table

POSITIONS = 64
_BLOCK_ROWS = 16_384


class Dataset:
    """Tokens get provisional rows here, in order of appearance. A `Layout` maps them to a model's rows."""

    def __init__(self, spec: Spec, log: Table, folder: Path, erasures: Erasures) -> None:
        self.spec = spec
        self._folder = folder
        numbers = count(1)
        self.vocabularies: dict[str, Vocabulary] = {
            name: GrowingVocabulary(numbers, *spec.token_rules(name))
            for name, feature in spec.inputs.items()
            if feature.kind.has_tokens
        }
        self._feature_map = FeatureMap(spec, self.vocabularies, spec.tensors())
        self.token_tensors = spec.token_tensors()
        self.rows = self.blocks = 0
        self.ads: list[Ad] = []
        self.ad_tokens = np.zeros(0, np.int32)
        self.ad_numbers = np.zeros(0, np.int32)
        """The same for every version of one ad."""
        self._logged_ads = [LoggedAd("", {})]
        self._indices: dict[object, int] = {}
        self._last_seen = np.zeros(0)
        self._in_catalogue = np.zeros(0, bool)
        self._clicks = np.zeros(2)
        """As counted, and as weighted."""
        self._read(log, erasures)

    def _read(self, log: Table, erasures: Erasures) -> None:
        data = self.spec.data
        position = position_column(self.spec, log)
        extra: dict[str | None, Kind] = {data.time: "time", position: "number"}
        kinds = (
            log_kinds(self.spec, log)
            | label_kinds(data)
            | {name: kind for name, kind in extra.items() if name}
        )
        random, dropped = np.random.default_rng(self.spec.train.seed), 0
        with progress("Reading the log", log.expected_rows()) as advance:
            for whole in with_impressions(data, log, log.read(kinds)):
                advance(len(whole))
                batch = self._without_erased(whole, erasures) if erasures.times and data.user_id else whole
                dropped += len(whole) - len(batch)
                if len(batch):
                    rate = sampling_rate(log, batch, data.negative_sampling_rate)
                    extras = {"rate": np.full(len(batch), rate, "f"), "draw": random.random(len(batch), "f")}
                    self._write_blocks(self._encode(batch, position) | extras)
        log.check_bad_rows(data.skip_bad_rows)
        if dropped:
            note(f"Left out {dropped:,} rows of deleted users")
        if not self.rows:
            raise Invalid(f"{log.location} has no rows")

    def _without_erased(self, batch: pa.RecordBatch, erasures: Erasures) -> pa.RecordBatch:
        data = self.spec.data
        users, indices = distinct(batch[data.user_id])
        until = np.array([erasures.until(token(user)) for user in users])[indices]
        return batch.filter((batch[data.time].to_numpy() if data.time else 0) > until)

    def _encode(self, batch: pa.RecordBatch, position: str | None) -> Arrays:
        data = self.spec.data
        block = self._feature_map.encode_columns("request", batch, Lookups(self._locate))
        block |= self._feature_map.encode_columns("candidate", batch, Lookups(self._locate))
        seen, indices = logged_ads(self.spec, batch)
        block["ad"] = np.array([*map(self._index, seen)], np.int32)[indices]
        labels = read_labels(data, batch)
        block |= {name: column.astype(np.float32) for name, column in labels._asdict().items()}
        self._clicks += labels.click @ labels.impressions, labels.click @ labels.weight
        block["order"] = np.arange(self.rows, self.rows + len(batch))
        block["time"] = batch[data.time].to_numpy() if data.time else block["order"].astype(np.float64)
        positions = batch[position].to_numpy(False) if position else np.full(len(batch), np.nan)
        block["position"] = np.nan_to_num(positions.clip(0, POSITIONS - 2) + 1).astype(np.int8)
        unseen = np.full(len(self._logged_ads) - len(self._last_seen), -math.inf)
        self._last_seen = np.concatenate([self._last_seen, unseen])
        np.maximum.at(self._last_seen, block["ad"], block["time"])
        return block

    def _index(self, logged_ad: LoggedAd) -> int:
        key = msgspec.msgpack.encode(logged_ad) if logged_ad.values else logged_ad.ad_id
        if (index := self._indices.get(key)) is None:
            index = self._indices[key] = len(self._logged_ads)
            self._logged_ads.append(logged_ad)
        return index

    def _locate(self, ad_ids: list[str]) -> Array:
        return np.array([self._index(LoggedAd(ad_id, {})) if ad_id else 0 for ad_id in ad_ids], np.int32)

    def _write_blocks(self, arrays: Arrays) -> None:
        rows = len(arrays["click"])
        for start in range(0, rows, _BLOCK_ROWS):
            block = {name: array[start : start + _BLOCK_ROWS] for name, array in arrays.items()}
            save_file(block, self._folder / str(self.blocks))
            self.blocks += 1
        self.rows += rows

    def latest_ads(self, stored: Mapping[str, Ad]) -> list[Ad]:
        """Each ad as the log last described it. These stand in for a file of ads where there is none."""
        ads: dict[str, Ad] = {}
        for index in np.argsort(self._last_seen, kind="stable").tolist():
            ad_id, values = logged_ad = self._logged_ads[index]
            # An ad that was served before its upload must leave its ID free for its advertiser.
            awaits_upload = IMAGE_HASH in values and not values[IMAGE_HASH] and ad_id not in stored
            if self._last_seen[index] > -math.inf and not awaits_upload:
                before = ads.get(ad_id) or stored.get(ad_id) or Ad(ad_id)
                ads[ad_id] = logged_ad.applied_to(Ad(ad_id, before.features, before.image_sha256))
        return list(ads.values())

    def resolve(self, catalogue: Mapping[str, Ad]) -> None:
        """Gives the log's ads their features, once the catalogue is known."""
        self.ads = [ad.applied_to(catalogue.get(ad.ad_id) or Ad(ad.ad_id)) for ad in self._logged_ads]
        self._in_catalogue = np.array([ad.ad_id in catalogue and not ad.deleted for ad in self.ads])
        ids = self.vocabularies[self.spec.data.ad_id]
        self.ad_tokens = np.array(ids.rows_of([*map(creative_token, self.ads)]))
        firsts: dict[str, int] = {}
        self.ad_numbers = np.array(
            [firsts.setdefault(ad.ad_id, n) for n, ad in enumerate(self.ads)], np.int32
        )
        self._indices = {}

    def encoded_ads(self, encoders: EncoderVersions, encodings: Encodings) -> Arrays:
        chunks = batched(self.ads, 20_000)
        return stacked([encode_ads(self._feature_map, encoders, ads, encodings) for ads in chunks])

    @property
    def token_count(self) -> int:
        return 1 + sum(map(len, self.vocabularies.values()))

    def block(self, index: int) -> Arrays:
        block: Arrays = load_file(self._folder / str(index))
        if self.spec.data.weight and self._clicks.all():
            # Weights have no unit, so they are scaled until the log holds as much evidence as it has clicks.
            block["weight"] *= self._clicks[0] / self._clicks[1]
        if "request_histories" in block:
            block["request_histories"] *= self._in_catalogue[block["request_histories"]]
        return block

    def users(self, block: Arrays) -> Array:
        """Each row's user as a provisional row, or -1 for none."""
        if not (column := self.spec.data.user_id):
            return np.full(len(block["click"]), -1)
        users = block["request_categories"][:, 0]
        return np.where(users == self.vocabularies[column].rows.get(""), -1, users)


def stacked(parts: list[Arrays]) -> Arrays:
    """Joins arrays by row, padding lists to the longest."""
    joined = {}
    for name, first in parts[0].items():
        arrays = [part[name] for part in parts]
        if first.ndim == 3:
            width = max(array.shape[2] for array in arrays)
            arrays = [np.pad(array, ((0, 0), (0, 0), (0, width - array.shape[2]))) for array in arrays]
        joined[name] = np.concatenate(arrays)
    return joined
