import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModel, AutoTokenizer

from sightrank.encoders.bulk import encode_missing
from sightrank.encoders.runtime import FeatureExtractor, PictureEncoder, TextEncoder, open_encoder
from sightrank.errors import Invalid, UnsupportedPicture
from sightrank.graphs import Graph
from sightrank.settings import Settings
from sightrank.spec import CodebookSpec
from sightrank.storage.encodings import content_hash
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.codebook import ensure_codebook, ensure_text_encoder
from tests.support.shapes import shapes

SHAPES = shapes(130)
TRAINING, NEW = SHAPES[:120], SHAPES[120:]
TEXTS = ["red", "", "a blue circle on a yellow square", "long " * 5_000]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(Settings(workspace=tmp_path_factory.mktemp("workspace"), encoder_threads=1))


@pytest.fixture(scope="module")
def spec(backbones):
    return partial(CodebookSpec, image_model=backbones[0], text_model=backbones[1], width=16, epochs=2)


@pytest.fixture(scope="module")
def pictures(workspace):
    """Every fourth has no description, and one is no picture."""
    described = {
        workspace.creatives.put(data): text if i % 4 else None for i, (data, text) in enumerate(TRAINING)
    }
    return described | {workspace.creatives.put(b"%PDF-1.7"): "a leaflet"}


@pytest.fixture(scope="module")
def codebook(workspace, spec, pictures):
    return ensure_codebook(workspace, spec(), pictures)


@pytest.fixture(scope="module")
def text_bundle(workspace, backbones):
    return ensure_text_encoder(workspace, backbones[1])


@pytest.fixture
def batch_shapes(monkeypatch):
    seen, run = [], Graph.run

    def recording(graph, inputs):
        seen.extend(inputs[name].shape for name in ("pixels", "tokens") if name in inputs)
        return run(graph, inputs)

    monkeypatch.setattr(Graph, "run", recording)
    return seen


def encoded(encoder, contents):
    return encoder.encode([encoder.prepare(content) for content in contents])


def vectors(encodings):
    return np.stack([encoding.vector for encoding in encodings])


def assert_serving_agrees_with_training(workspace, bundle):
    stored = workspace.encodings.find(bundle.id, [content_hash(data) for data, _ in TRAINING])
    encoder = open_encoder(workspace, bundle.id)
    for data, _ in TRAINING:
        [served], trained = encoded(encoder, [data]), stored[content_hash(data)]
        assert served.ids == trained.ids
        np.testing.assert_allclose(served.vector, trained.vector, atol=1e-6)


def test_a_codebook_describes_itself(codebook):
    details = codebook.details
    assert (details["width"], details["sizes"], details["coarse"]) == (16, [4] * 5, True)
    assert [sum(counts) for counts in details["usage"]] == [len(TRAINING)] * 5
    assert details["metrics"]["recall_at_10"] > 0.5
    assert details["history"][-1]["beta"] == pytest.approx(10)


def test_an_upload_gets_the_ids_that_training_gave_its_picture(workspace, codebook):
    assert_serving_agrees_with_training(workspace, codebook)


def test_visual_ids_name_the_nearest_published_codewords(workspace, codebook):
    books = load_file(codebook.path("codewords.safetensors"))
    for encoding in encoded(open_encoder(workspace, codebook.id), [data for data, _ in NEW]):
        residual = encoding.vector - books["codewords.0"][encoding.ids[0]]
        parts = enumerate([encoding.vector, *np.split(residual, 4)])
        assert encoding.ids == tuple(
            np.linalg.norm(books[f"codewords.{i}"] - x, axis=1).argmin() for i, x in parts
        )
        assert np.linalg.norm(encoding.vector) == pytest.approx(1)


def test_picture_batches_are_padded_to_warmed_sizes_and_change_nothing(codebook, batch_shapes):
    files = [data for data, _ in NEW]
    together = encoded(PictureEncoder(codebook, "cpu", 1, sizes=(1, 4, 8)), files)
    assert [shape[0] for shape in batch_shapes] == [1, 4, 8, 8, 4]
    alone = encoded(PictureEncoder(codebook, "cpu", 1), files)
    assert [each.ids for each in together] == [each.ids for each in alone]
    np.testing.assert_allclose(vectors(together), vectors(alone), atol=1e-5)


def test_only_missing_pictures_are_encoded_and_failures_are_returned(
    workspace, codebook, pictures, batch_shapes
):
    hashes = [*pictures, *(workspace.creatives.put(data) for data, _ in NEW)]
    contents = {sha256: partial(workspace.creatives.read, sha256) for sha256 in hashes}
    [(sha256, error)] = encode_missing(workspace, codebook.id, contents).items()
    assert (sha256, type(error), error.field) == (content_hash(b"%PDF-1.7"), UnsupportedPicture, "image")
    assert len(batch_shapes) == len(NEW)
    assert len(workspace.encodings.find(codebook.id, hashes)) == len(SHAPES)


def test_nothing_missing_opens_no_encoder(workspace):
    assert encode_missing(workspace, "no-such-bundle", {}) == {}


def test_the_same_settings_reuse_a_codebook_and_other_settings_do_not(workspace, spec, pictures, codebook):
    other = ensure_codebook(workspace, spec(seed=1), pictures)
    assert workspace.bundles.ids("codebook")[0] == other.id != codebook.id
    published = workspace.bundles.ids("codebook")
    assert [ensure_codebook(workspace, spec(seed=seed), pictures).id for seed in (0, 1)] == [
        codebook.id,
        other.id,
    ]
    assert workspace.bundles.ids("codebook") == published


def test_an_ablation_reuses_cached_features(workspace, spec, pictures, codebook, monkeypatch):
    monkeypatch.setattr(FeatureExtractor, "extract", None)
    bundle = ensure_codebook(workspace, spec(quantization="none"), pictures)
    stored = workspace.encodings.find(bundle.id, pictures).values()
    assert (bundle.details["sizes"], bundle.details["coarse"], len(stored)) == ([], False, len(TRAINING))
    assert {(each.ids, len(each.vector)) for each in stored} == {((), 16)}


def test_fine_tuning_publishes_the_changed_backbone(workspace, spec, pictures, codebook):
    tuned = ensure_codebook(
        workspace, spec(fine_tune=True, coarse=False, text_pooling="cls", epochs=1), pictures
    )
    assert tuned.details["sizes"] == [4] * 4
    assert tuned.manifest.checksums["encoder.onnx.data"] != codebook.manifest.checksums["encoder.onnx.data"]
    assert_serving_agrees_with_training(workspace, tuned)


def test_a_collapsed_codebook_is_not_published(workspace, spec, pictures, backbones, tmp_path):
    blind = AutoModel.from_pretrained(shutil.copytree(backbones[0], tmp_path / "blind"))
    next(blind.parameters()).data = torch.zeros_like(next(blind.parameters()))
    blind.save_pretrained(tmp_path / "blind")
    before = workspace.bundles.ids("codebook")
    with pytest.raises(Invalid, match="collapsed"):
        ensure_codebook(workspace, spec(image_model=str(tmp_path / "blind")), pictures)
    assert workspace.bundles.ids("codebook") == before


def test_a_catalogue_with_no_readable_picture_says_so(workspace, spec, pictures, codebook):
    with pytest.raises(Invalid, match=r"no ad has a readable picture .*accepted format"):
        ensure_codebook(workspace, spec(), {content_hash(b"%PDF-1.7"): None}, reuse=False)


def test_a_model_that_cannot_be_loaded_is_named_in_one_line(workspace, spec, pictures, backbones, tmp_path):
    for name in (str(tmp_path), backbones[1]):
        with pytest.raises(Invalid, match=r'^the picture model ".*" cannot be loaded: .*\.$'):
            ensure_codebook(workspace, spec(image_model=name), pictures)
    with pytest.raises(Invalid, match="it is not a text encoder"):
        ensure_text_encoder(workspace, backbones[0])


def test_a_text_vector_is_the_mean_of_its_tokens_at_unit_length(workspace, text_bundle, backbones):
    model, tokenizer = AutoModel.from_pretrained(backbones[1]), AutoTokenizer.from_pretrained(backbones[1])
    for text, encoding in zip(TEXTS, encoded(open_encoder(workspace, text_bundle.id), TEXTS), strict=True):
        mean = model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(encoding.vector, (mean / mean.norm()).detach(), atol=1e-5)
        assert (encoding.ids, len(encoding.vector)) == ((), text_bundle.details["width"])


def test_a_text_vector_does_not_depend_on_its_batch(text_bundle, batch_shapes):
    texts = [*TEXTS, "\ud800 alone"]
    together = encoded(TextEncoder(text_bundle, "cpu", 1, sizes=(2, 4)), texts)
    assert batch_shapes == [(2, 32), (4, 32), (4, 64), (2, 32)]
    np.testing.assert_allclose(
        vectors(together), vectors(encoded(TextEncoder(text_bundle, "cpu", 1), texts)), atol=1e-6
    )


def test_the_codebook_leaves_its_descriptions_for_sentence_features(workspace, codebook, text_bundle):
    assert workspace.bundles.ids("text") == [text_bundle.id]
    assert workspace.encodings.find(text_bundle.id, [content_hash(TRAINING[1][1])])
