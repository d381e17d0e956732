import json

import torch
from transformers import SiglipVisionConfig, SiglipVisionModel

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
