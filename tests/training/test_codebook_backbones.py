import json
import shutil

import pytest
import torch
from PIL import Image
from transformers import (
    AutoTokenizer,
    SiglipImageProcessorPil,
    SiglipProcessor,
    SiglipVisionConfig,
    SiglipVisionModel,
)

from sightrank.errors import Invalid
from sightrank_training.codebook.backbones import PictureBackbone


def test_siglip_gives_its_pooled_vector_and_the_average_of_its_patches(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = SiglipVisionModel(SiglipVisionConfig(image_size=32, **sizes)).eval()
    network.save_pretrained(tmp_path)
    settings = {"size": 32, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    backbone, pixels = PictureBackbone(str(tmp_path)), torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    pooled, patches = backbone({"pixels": pixels}).split(backbone.stages, 1)
    expected = network(pixel_values=pixels.permute(0, 3, 1, 2) / 255, output_hidden_states=True)
    torch.testing.assert_close(pooled, expected.pooler_output, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(patches, expected.hidden_states[-1].mean(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"do_normalize": False}, {"rescale_factor": 1 / 127.5}])
def test_pictures_are_normalised_as_the_saved_processor_would(backbones, tmp_path, settings):
    folder = shutil.copytree(backbones[0], tmp_path / "model", ignore=lambda *_: ["preprocessor_config.json"])
    assert PictureBackbone(str(folder)).image_size == 224
    pictures = SiglipImageProcessorPil(size={"height": 48, "width": 48}, **settings)
    SiglipProcessor(pictures, AutoTokenizer.from_pretrained(backbones[1])).save_pretrained(folder)
    backbone, pixels = PictureBackbone(str(folder)), torch.randint(256, (48, 48, 3), dtype=torch.uint8)
    expected = pictures(Image.fromarray(pixels.numpy()), return_tensors="pt")["pixel_values"][0]
    assert backbone.image_size == 48
    torch.testing.assert_close(pixels.permute(2, 0, 1) * backbone.gain + backbone.offset, expected)


def test_damaged_settings_are_not_taken_for_none(backbones, tmp_path):
    folder = shutil.copytree(backbones[0], tmp_path / "model")
    (folder / "processor_config.json").write_text("{")
    with pytest.raises(Invalid, match="processor_config"):
        PictureBackbone(str(folder))
