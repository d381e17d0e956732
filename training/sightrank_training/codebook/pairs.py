"""Pictures with their descriptions, as the trainer reads them: cached features, or whole backbones."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.arrays import Array
from sightrank.encoders.pictures import prepare
from sightrank.encoders.runtime import masked, tokenize
from sightrank_training.codebook.backbones import PictureBackbone, TextBackbone
from sightrank_training.tensors import tensors


class Pairs(nn.Module):
    """`load` gives some rows' inputs, on any thread; calling the module turns those into features."""

    def __init__(self, described: Sequence[bool], stages: Sequence[int], knows_text: bool = False) -> None:
        super().__init__()
        self.described = np.array(described, bool)
        self.stages, self.knows_text = stages, knows_text

    def load(self, rows: Array) -> dict[str, Tensor]:
        raise NotImplementedError


class FrozenPairs(Pairs):
    def __init__(
        self,
        pictures: Array,
        texts: Sequence[Array | None],
        stages: Sequence[int] = (),
        knows_text: bool = False,
    ) -> None:
        super().__init__([text is not None for text in texts], stages, knows_text)
        blank = np.zeros_like(next((text for text in texts if text is not None), np.zeros(1, np.float32)))
        self._pictures = pictures
        self._texts = np.stack([blank if text is None else text for text in texts])

    def load(self, rows: Array) -> dict[str, Tensor]:
        return tensors({"pictures": self._pictures[rows], "texts": self._texts[rows]})

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return inputs["pictures"], inputs["texts"]


class TunedPairs(Pairs):
    """The backbones stay in evaluation mode: batch statistics would tie a picture to its batch and rank."""

    def __init__(
        self,
        picture_backbone: PictureBackbone,
        text_backbone: TextBackbone,
        pictures: Sequence[Callable[[], bytes]],
        texts: Sequence[str | None],
    ) -> None:
        super().__init__([text is not None for text in texts], picture_backbone.stages)
        self.picture_backbone = picture_backbone
        self.text_backbone = text_backbone
        self._pictures = pictures
        self._texts = texts

    def load(self, rows: Array) -> dict[str, Tensor]:
        pixels = np.stack([prepare(self._pictures[row](), self.picture_backbone.image_size) for row in rows])
        tokens = [tokenize(self.text_backbone.tokenizer, self._texts[row] or "") for row in rows]
        inputs = {"pixels": pixels} | masked(tokens, max(1, *map(len, tokens)))
        return tensors(inputs)

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        # bfloat16 needs no loss scaling. Distances and the loss stay in float32.
        mixed = inputs["pixels"].is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(inputs["pixels"].device.type, torch.bfloat16, enabled=mixed):
            return self.picture_backbone(inputs).float(), self.text_backbone(inputs).float()
