"""The published encoders: pictures to visual IDs and a vector, and texts to a vector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from sightrank.arrays import Array
from sightrank.encoders import pictures
from sightrank.errors import Invalid
from sightrank.graphs import Graph
from sightrank.limits import MAX_TEXT_LENGTH
from sightrank.parallel import batched, usable_cores
from sightrank.settings import Device, Settings
from sightrank.storage.bundles import Bundle
from sightrank.storage.encodings import Encoding
from sightrank.storage.workspace import Workspace

# CUDA plans its kernels anew for every shape, so it only ever sees these batch sizes.
_CUDA_SIZES = (1, 4, 16, 64)
_TOKEN_STEP = 32


class Encoder:
    """`prepare` is safe on any thread. `encode` takes any number, and gains nothing past `batch_size`."""

    def __init__(self, path: Path, device: Device, threads: int, sizes: Sequence[int]) -> None:
        self._graph = Graph(path, device, threads)
        self.device = self._graph.device
        self._sizes = sizes or (_CUDA_SIZES if self.device == "cuda" else ())
        self.batch_size = max(self._sizes, default=1)

    def prepare(self, content: Any) -> Array:
        raise NotImplementedError

    def encode(self, prepared: Sequence[Array]) -> list[Encoding]:
        raise NotImplementedError


class FeatureExtractor(Encoder):
    """A picture backbone's graph. Training runs it too, so that its visual IDs match those of serving."""

    def __init__(
        self, path: Path, image_size: int, device: Device, threads: int, sizes: Sequence[int] = ()
    ) -> None:
        super().__init__(path, device, threads, sizes)
        self._image_size = image_size
        # One picture fills a core's cache, so a batch only helps to occupy further cores.
        self.batch_size = max(self._sizes, default=min(threads, 8))
        for size in self._sizes:
            self.extract([np.zeros((image_size, image_size, 3), np.uint8)] * size)

    def prepare(self, content: bytes) -> Array:
        return pictures.prepare(content, self._image_size)

    def extract(self, prepared: Sequence[Array]) -> Array:
        batches = batched(prepared, self.batch_size)
        features = [
            self._graph.run({"pixels": padded(each, self._sizes)})[0][: len(each)] for each in batches
        ]
        return np.concatenate(features)


class PictureEncoder(FeatureExtractor):
    def __init__(self, bundle: Bundle, device: Device, threads: int, sizes: Sequence[int] = ()) -> None:
        super().__init__(bundle.path("encoder.onnx"), bundle.details["image_size"], device, threads, sizes)
        self._quantizer = Graph(bundle.path("quantizer.onnx"))

    def encode(self, prepared: Sequence[Array]) -> list[Encoding]:
        return quantize(self._quantizer, self.extract(prepared)) if len(prepared) else []


def quantize(quantizer: Graph, features: Array) -> list[Encoding]:
    """Runs the quantizer, whose outputs are the unit vectors and then one column for each visual ID."""
    vectors, *columns = quantizer.run({"features": features})
    return [Encoding.of([column[row] for column in columns], vector) for row, vector in enumerate(vectors)]


class TextEncoder(Encoder):
    """On a CPU it encodes one text at a time, since a batch's padding costs more than the batch saves."""

    def __init__(self, bundle: Bundle, device: Device, threads: int, sizes: Sequence[int] = ()) -> None:
        super().__init__(bundle.path("encoder.onnx"), device, threads, sizes)
        self._tokenizer = Tokenizer.from_file(str(bundle.path("tokenizer.json")))
        self._max_tokens: int = bundle.details["max_tokens"]
        for size in self._sizes:
            self.encode([self.prepare("")] * size)

    def prepare(self, content: str) -> Array:
        return tokenize(self._tokenizer, content)

    def encode(self, prepared: Sequence[Array]) -> list[Encoding]:
        batches = batched(prepared, self.batch_size)
        return [Encoding.of((), vector) for batch in batches for vector in self._vectors(batch)]

    def _vectors(self, batch: Sequence[Array]) -> Array:
        length = max(1, *map(len, batch))
        if self._sizes:
            length = min(length + -length % _TOKEN_STEP, self._max_tokens)
        inputs = {name: padded(list(rows), self._sizes) for name, rows in masked(batch, length).items()}
        return self._graph.run(inputs)[0][: len(batch)]


def tokenize(tokenizer: Tokenizer, text: str) -> Array:
    # JSON can carry lone surrogates, which the tokenizer refuses.
    text = text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()
    return np.array(tokenizer.encode(text).ids, np.int64)


def masked(texts: Sequence[Array], length: int) -> dict[str, Array]:
    """A text backbone's inputs, `tokens` and `mask`, padded to [B, length]."""
    mask = np.arange(length) < np.array([len(text) for text in texts])[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(texts)
    return {"tokens": tokens, "mask": mask.astype(np.int64)}


def encoder_threads(settings: Settings) -> int:
    return settings.encoder_threads or usable_cores()


def open_encoder(workspace: Workspace, bundle_id: str) -> Encoder:
    bundle = workspace.bundles.open(bundle_id)
    if bundle.manifest.kind == "model":
        raise Invalid(f"{bundle_id} is a model, not a codebook or a text encoder")
    kind = PictureEncoder if bundle.manifest.kind == "codebook" else TextEncoder
    return kind(bundle, workspace.settings.device, encoder_threads(workspace.settings))


def padded(rows: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Stacks rows, repeating the last up to the smallest of `sizes` that holds them."""
    size = min((size for size in sizes if size >= len(rows)), default=len(rows))
    return np.stack([*rows, *[rows[-1]] * (size - len(rows))])
