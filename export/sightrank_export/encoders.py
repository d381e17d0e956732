"""The encoders' three graphs, each checked against torch on shapes that it was not traced with."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from sightrank.arrays import Array
from sightrank.encoders.runtime import masked, tokenize
from sightrank_export.graphs import check_graph, export_graph
from sightrank_training.codebook.backbones import PictureBackbone, TextBackbone
from sightrank_training.codebook.trainer import TrainedCodebook
from sightrank_training.tensors import tensors

_BACKBONE_TOLERANCE = 1e-3
_QUANTIZER_TOLERANCE = 1e-6


class HardQuantizer(nn.Module):
    """Runs in float64, so that neither the batch nor the processor can tip a picture to another codeword."""

    def __init__(self, codebook: TrainedCodebook) -> None:
        super().__init__()
        self.projection = copy.deepcopy(codebook.projection).double()
        self.quantizer = copy.deepcopy(codebook.quantizer).double()

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        vectors = self.projection(inputs["features"].double())
        return vectors.float(), *self.quantizer.hard(vectors)[0]


def export_picture_backbone(backbone: PictureBackbone, path: Path) -> None:
    shape = (3, backbone.image_size, backbone.image_size, 3)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    export_graph(backbone, {"pixels": pixels[:2]}, {"pixels": {0: "B"}}, ["features"], path)
    for rows in (1, 3):
        check_graph(backbone, path, {"pixels": pixels[:rows]}, _BACKBONE_TOLERANCE)


def export_quantizer(codebook: TrainedCodebook, features: Array, path: Path) -> None:
    module, sample = HardQuantizer(codebook), torch.tensor(features[:1024])
    outputs = ["vectors", *(f"ids_{position}" for position in range(len(codebook.quantizer.sizes)))]
    export_graph(module, {"features": sample[[0, 0]]}, {"features": {0: "B"}}, outputs, path)
    for rows in (sample[:1], sample):
        check_graph(module, path, {"features": rows}, _QUANTIZER_TOLERANCE)


def export_text_backbone(backbone: TextBackbone, path: Path) -> None:
    def inputs(*texts: str) -> dict[str, Tensor]:
        tokens = [tokenize(backbone.tokenizer, text) for text in texts]
        return tensors(masked(tokens, max(map(len, tokens))))

    axes = {0: "B", 1: "length"}
    example = inputs("red shoes on sale", "a new phone")
    export_graph(backbone, example, {"tokens": axes, "mask": axes}, ["vectors"], path)
    for texts in (["tea"], ["tea", "a blue kettle", "long " * backbone.max_tokens]):
        check_graph(backbone, path, inputs(*texts), _BACKBONE_TOLERANCE)
