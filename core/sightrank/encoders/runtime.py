"""The published encoders: pictures to visual IDs and a vector, and texts to a vector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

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


class Encoder(Protocol):
    """`prepare` is safe on any thread. `encode` takes any number, and gains nothing past `batch_size`."""

    id: str
    device: str
    batch_size: int

    def prepare(self, content: Any, /) -> Array: ...
    def encode(self, prepared: Sequence[Array], /) -> list[Encoding]: ...


class FeatureExtractor:
    """A picture backbone's graph. Training runs it too, so that it gives the IDs that serving will."""

    def __init__(
        self, path: Path, image_size: int, device: Device, threads: int, sizes: Sequence[int] | None = None
    ) -> None:
        self._graph = Graph(path, device, threads)
        self._image_size = image_size
        self._sizes = _warmed_sizes(self._graph, sizes)
        self.device = self._graph.device
        # One picture fills a core's cache, so a batch only helps to occupy further cores.
        self.batch_size = max(self._sizes, default=min(threads, 8))
        for size in self._sizes:
            self.extract([np.zeros((image_size, image_size, 3), np.uint8)] * size)

    def prepare(self, data: bytes) -> Array:
        return pictures.prepare(data, self._image_size)

    def extract(self, prepared: Sequence[Array]) -> Array:
        return np.concatenate(
            [
                self._graph.run({"pixels": padded(batch, self._sizes)})[0][: len(batch)]
                for batch in batched(prepared, self.batch_size)
            ]
        )


class PictureEncoder(FeatureExtractor):
    def __init__(
        self, bundle: Bundle, device: Device, threads: int, sizes: Sequence[int] | None = None
    ) -> None:
        super().__init__(bundle.path("encoder.onnx"), bundle.details["image_size"], device, threads, sizes)
        self.id = bundle.id
        self._quantizer = Graph(bundle.path("quantizer.onnx"))

    def encode(self, prepared: Sequence[Array]) -> list[Encoding]:
        return quantize(self._quantizer, self.extract(prepared)) if len(prepared) else []


def quantize(quantizer: Graph, features: Array) -> list[Encoding]:
    """The graph gives the unit vectors, then one column for each position of the visual IDs."""
    vectors, *columns = quantizer.run({"features": features})
    return [Encoding.of([column[row] for column in columns], vector) for row, vector in enumerate(vectors)]


class TextEncoder:
    def __init__(
        self, bundle: Bundle, device: Device, threads: int, sizes: Sequence[int] | None = None
    ) -> None:
        self._graph = Graph(bundle.path("encoder.onnx"), device, threads)
        self._tokenizer = Tokenizer.from_file(str(bundle.path("tokenizer.json")))
        self._max_tokens: int = bundle.details["max_tokens"]
        self._sizes = _warmed_sizes(self._graph, sizes)
        self.id = bundle.id
        self.device = self._graph.device
        # On a CPU the padding of a batch costs more than the batch saves.
        self.batch_size = max(self._sizes, default=1)
        for size in self._sizes:
            self.encode([self.prepare("")] * size)

    def prepare(self, text: str) -> Array:
        return tokenize(self._tokenizer, text)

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
    """A text backbone's inputs, [B, length] each."""
    mask = np.arange(length) < np.array([len(text) for text in texts])[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(texts)
    return {"tokens": tokens, "mask": mask.astype(np.int64)}


def _warmed_sizes(graph: Graph, sizes: Sequence[int] | None) -> Sequence[int]:
    return sizes or (_CUDA_SIZES if graph.device == "cuda" else ())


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
