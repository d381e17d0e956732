import re

import pytest

from sightrank.errors import Invalid
from sightrank.spec import Spec, load_spec

MINIMAL = '[data]\nlog = "logs/*.csv"\nlabel = "click"\nad_id = "ad"\n'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "spec.toml").write_text(MINIMAL, "utf-8-sig")
    return tmp_path / "spec.toml"


def test_paths_are_relative_to_the_file(path):
    assert load_spec(path).data.log == str(path.parent / "logs/*.csv")


def test_overrides_take_toml_values_and_bare_words(path):
    spec = load_spec(path, ["model.kind=deep", "model.hidden=[8, 4]", "model.visual=false"])
    assert (spec.model.kind, spec.model.hidden, spec.model.visual) == ("deep", [8, 4], False)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.knd=deep", "model.knd: unknown key"),
        ("model.kind=huge", "model.kind: Input should be"),
        ("data.split=time", "needs data.time"),
        ("data.negative_sampling_rate=0", "data.negative_sampling_rate"),
        ('features.seen={side="ad", type="ads"}', 'needs side = "request"'),
        ('features.seen={side="ad", type="list"}', "features.seen: type should be one of category, number"),
        ('features.click={side="request", type="number"}', "already data.label"),
        ('features.seen={side="request", type="tags", add_clicks=false}', 'add_clicks needs type = "ads"'),
        ("data.log=", "data.log: String should have at least 1 character"),
        ("train.epochs", "expected KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(path, override, message):
    with pytest.raises(Invalid, match=re.escape(message)):
        load_spec(path, [override])


def test_every_key_is_documented(request):
    page = (request.config.rootpath / "docs/spec.md").read_text()
    sections = {name: field.annotation for name, field in Spec.model_fields.items() if name != "features"}
    assert [
        f"{name}.{key}"
        for name, kind in sections.items()
        for key in kind.model_fields
        if f"`{name}.{key}`" not in page
    ] == []
