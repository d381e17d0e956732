"""Pretrained picture and text networks, from a Hugging Face name or a folder."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers.image_processing_base import ImageProcessingMixin

from sightrank.errors import Invalid

Pooling = Literal["mean", "cls"]

_MAX_TOKENS = 256
_STAGES = 3
_IMAGENET: dict[str, Any] = {
    "size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}


class PictureBackbone(nn.Module):
    """`pixels`, uint8 [B, size, size, 3], to features [B, F].

    A ResNet gives the averages of its last `stages`: the earlier ones hold the palette and the style,
    which the last has learnt to ignore. SigLIP's pooled vector keeps only what matches a caption, so the
    average of its patches comes with it, as a second stage.
    """

    gain: Tensor
    offset: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        with _loading("picture", name):
            network, missing = _network(name)
            self.network = getattr(network, "vision_model", network)
            if self.network.main_input_name != "pixel_values":
                raise ValueError("it does not take pictures")
            settings = _IMAGENET | _preprocessing(name)
            size = settings.get("crop_size") or settings["size"]
            self.image_size: int = size if isinstance(size, int) else min(size.values())
        # A classifier's checkpoint often lacks the pooler, which would then be random.
        self._has_pooler = not any("pooler" in key for key in missing)
        config = self.network.config
        self._is_resnet = config.model_type == "resnet"
        self.knows_text: bool = config.model_type.startswith(("siglip", "clip"))
        self.stages: list[int] = []
        if self._is_resnet:
            self.stages = list(config.hidden_sizes[-_STAGES:])
        elif config.model_type == "siglip_vision_model":
            self.stages = [config.hidden_size] * 2
        mean, deviation = (torch.tensor(settings[key]).view(-1, 1, 1) for key in ("image_mean", "image_std"))
        levels = round(1 / settings["rescale_factor"], 6) if settings["do_rescale"] else 1
        self.register_buffer("gain", 1 / (levels * deviation))
        self.register_buffer("offset", -mean / deviation)
        self.eval()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        pixels = inputs["pixels"].permute(0, 3, 1, 2) * self.gain + self.offset
        output = self.network(pixel_values=pixels, output_hidden_states=bool(self.stages))
        if self._is_resnet:
            return torch.cat([maps.mean((2, 3)) for maps in output.hidden_states[-len(self.stages) :]], 1)
        pooled = output.get("pooler_output") if self._has_pooler else None
        features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return torch.cat([features, output.hidden_states[-1].mean(1)], 1) if self.stages else features

    def checksum(self) -> str:
        """Identifies the weights themselves, since a model's name or folder can be reused."""
        digest = hashlib.sha256(f"{self.image_size} {self.stages}".encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


class TextBackbone(nn.Module):
    """`tokens` and `mask`, [B, length] each, to unit vectors [B, F]."""

    def __init__(self, name: str, pooling: Pooling) -> None:
        super().__init__()
        with _loading("text", name):
            network, _ = _network(name)
            self.network = getattr(network, "text_model", network)
            if self.network.main_input_name != "input_ids" or self.network.config.is_encoder_decoder:
                raise ValueError("it is not a text encoder")
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
            self.tokenizer: Tokenizer = tokenizer.backend_tokenizer
        positions = getattr(self.network.config, "max_position_embeddings", _MAX_TOKENS)
        self.max_tokens: int = min(_MAX_TOKENS, tokenizer.model_max_length, positions)
        self.width: int = self.network.config.hidden_size
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.max_tokens)
        self._pooling = pooling
        self.eval()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        states = self.network(input_ids=inputs["tokens"], attention_mask=inputs["mask"]).last_hidden_state
        pooled = states[:, 0] if self._pooling == "cls" else (states * inputs["mask"][..., None]).sum(1)
        return nn.functional.normalize(pooled, dim=1)


def _network(name: str) -> tuple[Any, set[str]]:
    """Loads a network from safetensors only, because the older weight files are pickles."""
    network, report = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if absent := sorted(key for key in report["missing_keys"] if "pooler" not in key and "weight" in key):
        raise ValueError(f"its weights lack {absent[0]}")
    return network, set(report["missing_keys"])


def _preprocessing(name: str) -> dict[str, Any]:
    """The settings of the model's picture processor, from whichever file the library saved them in."""
    try:
        saved, _ = ImageProcessingMixin.get_image_processor_dict(name)
    except OSError as error:
        if error.__context__:  # a damaged file or a failed download
            raise
        return {}  # a folder saved from the bare network has none
    settings = {key: value for key, value in saved.items() if value is not None}
    if not settings.get("do_normalize", True):
        settings |= {"image_mean": 0.0, "image_std": 1.0}
    return settings


@contextmanager
def _loading(role: str, name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub, the file formats and each architecture raise their own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Invalid(
            f'the {role} model "{name}" cannot be loaded: {cause}. '
            "Give a Hugging Face name, or a folder with config.json and safetensors weights."
        ) from error
