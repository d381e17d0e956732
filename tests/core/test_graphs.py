"""GPUs that do not work. No machine that runs these tests needs one, so the card is a stand-in."""

import onnxruntime
import pytest

from sightrank import graphs
from sightrank.encoders.runtime import open_encoder
from sightrank.errors import Conflict
from sightrank.registry.model_card import model_card
from tests.support.shop import shop_world


@pytest.fixture
def card(monkeypatch):
    """A card on which every graph loads. It computes on the CPU, unless it has no kernels."""

    class Session(onnxruntime.InferenceSession):
        has_kernels = True

        def __init__(self, path, options, providers):
            super().__init__(path, options, ["CPUExecutionProvider"])
            self.on_card = len(providers) > 1

        def get_providers(self):
            return ["CUDAExecutionProvider"] * self.on_card + super().get_providers()

        def run(self, *arguments):
            if self.on_card and not self.has_kernels:
                raise RuntimeError("no kernel image is available for execution on the device")
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(graphs, "has_cuda_driver", lambda: True)
    return Session


def encoded(shop, device):
    """The devices of the shop's two encoders, and what they make of a picture and a text."""
    workspace = shop.workspace(device=device)
    encoders = [open_encoder(workspace, name) for name in model_card(workspace).encoders.bundles]
    contents = zip(encoders, [shop_world().ads[0].picture(), "a red ring"], strict=True)
    return {each.device for each in encoders}, [each.encode([each.prepare(it)]) for each, it in contents]


def test_a_card_that_works_is_used(shop, card):
    assert encoded(shop, "auto")[0] == encoded(shop, "cuda")[0] == {"cuda"}


def test_a_card_without_kernels_is_passed_over_or_refused_by_the_setting(shop, card, caplog):
    card.has_kernels = False
    assert encoded(shop, "auto") == encoded(shop, "cpu")
    assert "no kernel image" in caplog.text
    with pytest.raises(Conflict, match="no kernel image"):
        encoded(shop, "cuda")


def test_loading_cudas_libraries_prints_nothing_to_standard_output(shop, card, capsys):
    encoded(shop, "auto")
    assert capsys.readouterr().out == ""
