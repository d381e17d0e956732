"""`codebook train`, and the encoder bundles that `train` finds by their settings or else makes."""

import heapq
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from sightrank.arrays import Array
from sightrank.encoders.bulk import encode_all, encode_missing
from sightrank.encoders.pictures import PREPARATION_VERSION, prepare
from sightrank.encoders.runtime import FeatureExtractor, encoder_threads, quantize
from sightrank.errors import Invalid, SightrankError
from sightrank.features.ads import text_of
from sightrank.graphs import Graph
from sightrank.parallel import batched
from sightrank.progress import note
from sightrank.spec import CodebookSpec, Spec
from sightrank.storage.ads import Ad
from sightrank.storage.bundles import Bundle
from sightrank.storage.encodings import Encoding, content_hash
from sightrank.storage.workspace import Workspace
from sightrank_export.encoders import (
    HardQuantizer,
    export_picture_backbone,
    export_quantizer,
    export_text_backbone,
)
from sightrank_pipelines.ads_file import read_ads
from sightrank_pipelines.codebook_reuse import reusable, sketch_of, with_live_text_model
from sightrank_pipelines.demo_data import is_demo, training_catalogue
from sightrank_pipelines.patience import patiently
from sightrank_training.codebook.backbones import PictureBackbone, Pooling, TextBackbone
from sightrank_training.codebook.feature_cache import FeatureCache
from sightrank_training.codebook.pairs import FrozenPairs, TunedPairs
from sightrank_training.codebook.plan import MAX_PICTURES, MIN_DESCRIPTIONS
from sightrank_training.codebook.trainer import TrainedCodebook, train_codebook
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.distributed import from_first, process_group, rank, training_device

Descriptions = dict[str, str | None]


def ensure_text_encoder(workspace: Workspace, name: str, pooling: Pooling = "mean") -> Bundle:
    """Finds or publishes a text encoder. Call it on every rank, or inside `from_first`."""
    fingerprint = content_hash(json.dumps([name, pooling]))

    def publish() -> str:
        note(f"Exporting {name}")
        backbone = TextBackbone(name, pooling)
        with workspace.scratch() as folder:
            export_text_backbone(backbone, folder / "encoder.onnx")
            backbone.tokenizer.save(str(folder / "tokenizer.json"))
            details = {"width": backbone.width, "max_tokens": backbone.max_tokens, "name": name}
            return workspace.bundles.publish("text", folder, details, fingerprint).id

    return workspace.bundles.open(
        from_first(lambda: next(iter(workspace.bundles.ids("text", fingerprint)), None) or publish())
    )


def ensure_codebook(
    workspace: Workspace,
    spec: CodebookSpec,
    pictures: Mapping[str, str | None],
    reuse: bool = True,
    kept: str | None = None,
    for_demo: bool = False,
) -> Bundle:
    """`pictures` maps stored creatives' hashes to descriptions. Call it on every rank.

    A new codebook comes with the encodings of the pictures that it was trained on: a bounded sample, without
    the unreadable. `encode_missing` does the rest. `kept` is the codebook of a model that is continued.
    """
    fingerprint = content_hash(json.dumps([spec.model_dump(), PREPARATION_VERSION], sort_keys=True))
    alike = workspace.bundles.ids("codebook", fingerprint) if reuse else []
    if newest := from_first(lambda: reusable(workspace, alike, pictures, kept, for_demo)):
        return workspace.bundles.open(newest)
    with workspace.scratch() as folder:
        builder = _CodebookBuilder(workspace, spec, pictures, folder)
        trained = builder.train()
        return workspace.bundles.open(from_first(lambda: builder.publish(trained, fingerprint)))


def try_codebook(
    workspace: Workspace, spec: CodebookSpec, pictures: Mapping[str, str | None], hashes: Iterable[str]
) -> tuple[CodebookWeights, dict[str, Encoding]]:
    """Trains on `pictures` and encodes `hashes`, all in memory, so that no codebook in use is displaced."""
    with workspace.scratch() as folder:
        builder = _CodebookBuilder(workspace, spec, pictures, folder)
        trained, encodings = builder.train(), {}
        quantizer = HardQuantizer(trained).requires_grad_(False)
        for some in batched(hashes, 10_000):
            readable, features = builder.features(some)
            vectors, *ids = quantizer({"features": torch.from_numpy(features)})
            for row, sha256 in enumerate(readable):
                encodings[sha256] = Encoding.of([column[row] for column in ids], vectors[row].numpy())
    return CodebookWeights(spec.width, trained.quantizer.codewords(), trained.quantizer.coarse), encodings


def _sample(pictures: Mapping[str, str | None]) -> Descriptions:
    """Takes described pictures first, then by hash, which is random but stable as the catalogue grows."""
    texts = {sha256: text if text and text.strip() else None for sha256, text in pictures.items()}
    chosen = heapq.nsmallest(MAX_PICTURES, texts, key=lambda sha256: (texts[sha256] is None, sha256))
    return {sha256: texts[sha256] for sha256 in chosen}


class _CodebookBuilder:
    """Builds a codebook bundle. Every rank trains, and only the first extracts, exports and publishes."""

    def __init__(
        self, workspace: Workspace, spec: CodebookSpec, pictures: Mapping[str, str | None], scratch: Path
    ) -> None:
        self._workspace = workspace
        self._spec = spec
        self._sample = _sample(pictures)
        self._tuned = spec.fine_tune and sum(map(bool, self._sample.values())) >= MIN_DESCRIPTIONS
        # Nothing will ask for tuned weights' features again, so their cache goes with the scratch folder.
        self._cache_folder = scratch if self._tuned else workspace.folder / "cache"
        self._folder = scratch / "bundle"
        self._folder.mkdir()
        self._backbone = PictureBackbone(spec.image_model)

    def train(self) -> TrainedCodebook:
        pairs = self._tuned_pairs() if self._tuned else self._frozen_pairs()
        return train_codebook(self._spec, pairs, training_device(self._workspace.settings))

    def _frozen_pairs(self) -> FrozenPairs:
        # Texts come first, so that a misspelt model is reported before the long wait for the pictures.
        texts = from_first(lambda: self._text_vectors(self._sample))
        hashes, features = from_first(lambda: self.features(list(self._sample)))
        vectors = [texts.get(sha256) for sha256 in hashes]
        return FrozenPairs(features, vectors, self._backbone.stages, self._backbone.knows_text)

    def _tuned_pairs(self) -> TunedPairs:
        text_backbone = TextBackbone(self._spec.text_model, self._spec.text_pooling)
        hashes = from_first(lambda: self._readable(list(self._sample)))
        loaders, texts = list(self._loaders(hashes).values()), [self._sample[sha256] for sha256 in hashes]
        return TunedPairs(self._backbone, text_backbone, loaders, texts)

    def _text_vectors(self, sample: Descriptions) -> dict[str, Array]:
        texts = {sha256: text for sha256, text in sample.items() if text}
        if len(texts) < MIN_DESCRIPTIONS:
            return {}
        bundle = ensure_text_encoder(self._workspace, self._spec.text_model, self._spec.text_pooling)
        contents = {content_hash(text): partial(str, text) for text in texts.values()}
        encode_missing(self._workspace, bundle.id, contents)
        found = self._workspace.encodings.find(bundle.id, contents)
        return {sha256: found[content_hash(text)].vector for sha256, text in texts.items()}

    def _readable(self, hashes: list[str]) -> list[str]:
        decode = partial(prepare, size=self._backbone.image_size)
        failures = encode_all("Checking pictures", self._loaders(hashes), decode, list, lambda _: None)
        return _without(hashes, failures)

    @cached_property
    def _graph(self) -> Path:
        note(f"Exporting {self._spec.image_model}")
        export_picture_backbone(self._backbone, path := self._folder / "encoder.onnx")
        return path

    def features(self, hashes: list[str]) -> tuple[list[str], Array]:
        """The readable pictures and their features. Those not yet cached go through the exported graph."""
        settings, size = self._workspace.settings, self._backbone.image_size
        cache = FeatureCache(self._cache_folder, self._backbone.checksum())
        if missing := self._loaders(cache.missing(hashes)):
            graph = FeatureExtractor(self._graph, size, settings.device, encoder_threads(settings))
            title = f"Encoding pictures ({graph.device})"
            hashes = _without(hashes, encode_all(title, missing, graph.prepare, graph.extract, cache.put))
        return hashes, cache.read(hashes)

    def _loaders(self, hashes: list[str]) -> dict[str, Callable[[], bytes]]:
        return {sha256: partial(self._workspace.creatives.read, sha256) for sha256 in hashes}

    def publish(self, trained: TrainedCodebook, fingerprint: str) -> str:
        hashes, features = self.features(list(self._sample))
        path = self._graph.with_name("quantizer.onnx")
        export_quantizer(trained, features, path)
        codewords = {f"codewords.{i}": words for i, words in enumerate(trained.quantizer.codewords())}
        save_file(codewords, self._folder / "codewords.safetensors")
        details = {
            "width": self._spec.width,
            "sizes": trained.quantizer.sizes,
            "coarse": trained.quantizer.coarse,
            "image_size": self._backbone.image_size,
            "pictures": sketch_of(self._sample),
            "usage": trained.usage,
            "metrics": trained.metrics,
            "history": trained.history,
            "settings": self._spec.model_dump(),
        }
        bundle = patiently(
            lambda: self._workspace.bundles.publish("codebook", self._folder, details, fingerprint)
        )
        quantizer = Graph(path)
        for rows in batched(range(len(hashes))):
            encodings = zip((hashes[row] for row in rows), quantize(quantizer, features[rows]), strict=True)
            self._workspace.encodings.put(bundle.id, dict(encodings))
        return bundle.id


def _without(hashes: list[str], failures: Mapping[str, SightrankError]) -> list[str]:
    if readable := [sha256 for sha256 in hashes if sha256 not in failures]:
        return readable
    cause = f" ({next(iter(failures.values()))})" if failures else ""
    raise Invalid(f"no ad has a readable picture{cause}; check data.image, or set model.visual = false")


def codebook_for(
    workspace: Workspace, spec: Spec, ads: list[Ad], reuse: bool, kept: str | None = None
) -> Bundle:
    if not (pictures := described_pictures(spec, ads)):
        raise Invalid("no ad has a picture; data.ads and data.image must name the ads and their paths")
    return ensure_codebook(workspace, spec.codebook, pictures, reuse, kept, is_demo(workspace, spec))


def described_pictures(spec: Spec, ads: list[Ad]) -> dict[str, str | None]:
    """A description for each picture's hash, if any ad with that picture has one."""
    pictures: dict[str, str | None] = {}
    for ad in ads:
        if sha256 := ad.image_sha256:
            pictures[sha256] = text_of(ad, spec.data.description or "") or pictures.get(sha256)
    return pictures


def train_new_codebook(workspace: Workspace, spec: Spec) -> Bundle | None:
    with process_group():
        spec = with_live_text_model(workspace, spec)
        ads = from_first(lambda: training_catalogue(workspace, spec, read_ads(workspace, spec, None)[0]))
        bundle = codebook_for(workspace, spec, list(ads.values()), reuse=False)
        return bundle if rank() == 0 else None
