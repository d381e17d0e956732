"""A scorer goes by a bundle's signatures, so a newer trainer can add to a bundle without stopping it."""

import hashlib
import json

import onnx
import pytest

from sightrank.registry.model_card import model_card
from sightrank.registry.signatures import TensorSpec
from sightrank.storage import schema
from sightrank.storage.bundles import NewerBundle
from sightrank_service.scoring.model import Model
from tests.support.processes import run


def edit_manifest(shop, edit):
    """Changes the live model as a newer trainer might have written it."""
    folder, workspace = shop.folder / "bundles" / shop.live, shop.workspace()
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest["details"], folder)
    for name in manifest["checksums"]:
        manifest["checksums"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with workspace.database.change() as (connection, _):
        this = schema.bundles.update().where(schema.bundles.c.id == shop.live)
        connection.execute(this.values(details=json.dumps(manifest["details"])))


def test_a_signature_gives_every_tensors_role_type_shape_and_features(trained_shop):
    signatures = model_card(trained_shop.workspace()).details.signatures
    inputs = {tensor.name: tensor for tensor in signatures["rows.onnx"].inputs}
    assert inputs["request_lists"] == TensorSpec(
        "request_lists", "features", "int32", ["requests", 2, "request_lists_length"], ["interests", "query"]
    )
    assert inputs["request_rows"] == TensorSpec("request_rows", "request_rows", "int64", ["candidates"])
    assert signatures["request.onnx"].outputs == [TensorSpec("logits", "logits", "float", ["candidates"])]
    assert [inputs[table.name] for table in signatures["ad.onnx"].outputs] == signatures["ad.onnx"].outputs


def test_new_spec_keys_new_outputs_and_other_tensor_names_change_no_answer(shop, server, serve):
    def renamed(name):
        return f"x{name[::-1]}"

    def edit(details, folder):
        spec = details["spec"]
        spec["model"] |= {"kind": "a later kind", "depth": 3}
        spec["data"] |= {"split": "by user", "region": "eu"}
        spec["features"]["age"]["unit"], spec["later section"], details["later"] = "years", {"key": 1}, True
        for name, signature in details["signatures"].items():
            graph = (model := onnx.load(folder / name, load_external_data=False)).graph
            public = {tensor.name for tensor in (*graph.input, *graph.output)}
            for names in (names for node in graph.node for names in (node.input, node.output)):
                names[:] = [renamed(each) if each in public else each for each in names]
            for tensor in (*graph.input, *graph.output):
                tensor.name = renamed(tensor.name)
            for tensor in (*signature["inputs"], *signature["outputs"]):
                tensor["name"] = renamed(tensor["name"])
            graph.node.append(onnx.helper.make_node("Neg", [graph.output[0].name], ["spread"]))
            graph.output.insert(0, onnx.helper.make_tensor_value_info("spread", onnx.TensorProto.FLOAT, None))
            signature["outputs"].insert(
                0, {"name": "spread", "role": "spread", "dtype": "float", "shape": []}
            )
            onnx.save(model, folder / name)

    edit_manifest(shop, edit)
    newer, features = serve(shop), {"age": 30, "clicked_ads": ["ad2"], "interests": ["new"]}
    for ads in (["ad1", "ad2"], [f"ad{number}" for number in range(40)]):
        assert (
            newer.score(ads, features=features)["results"] == server.score(ads, features=features)["results"]
        )
    assert newer.http.get("/v1/models").json()["live"]["kind"] == "a later kind"
    refused = run(shop.folder, "train", shop.spec, "--warm-start", check=False)
    assert "trained by a newer Sightrank" in refused.stderr


@pytest.mark.parametrize(
    "edit",
    [
        lambda details, _: details["spec"]["features"]["age"].update(type="a later type"),
        lambda details, _: details["signatures"]["rows.onnx"]["inputs"][0].update(role="a later role"),
    ],
    ids=["feature type", "input role"],
)
def test_an_input_that_this_version_cannot_give_is_refused_by_name(shop, edit):
    edit_manifest(shop, edit)
    with pytest.raises(NewerBundle, match=r"cannot give the model its \w+; upgrade Sightrank"):
        Model(shop.workspace(), shop.live)
    assert model_card(shop.workspace()).encoders.codebook, "uploads must still be encoded for it"
