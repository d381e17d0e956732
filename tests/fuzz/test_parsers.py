"""Every parser gives a result or an error that a user can read, whatever its input."""

import io
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sightrank.encoders.pictures import prepare, thumbnail
from sightrank.errors import SightrankError
from sightrank.features.types import TYPES
from sightrank.spec import load_spec
from sightrank.storage.engine import create_engine
from sightrank.tables.table import Table
from sightrank_pipelines.draft.draft import draft
from sightrank_pipelines.draft.writing import as_toml
from tests.fuzz.mutation import json_values, mutated

thorough = settings(max_examples=500)
SPEC = b'[data]\nlog = "a.csv"\nlabel = "c"\nad_id = "a"\n[features]\nf = { side = "ad", type = "tags" }\n'
CSV = b'ad_id,click,time,price,tags\r\n"a,1",1,2026-01-01T10:00Z,1.5,x|y\r\n'
CSV += b"b,no,1767225600,,\r\nb,0,1767225601,2,x\r\n"
JSON_LINES = b'{"ad_id": "a", "click": true, "tags": ["x"]}\n{"ad_id": 7, "click": 0, "price": 1.5}\n'


def picture(format, frames):
    images = [
        Image.effect_mandelbrot((16, 16), (-2, -1, size, 1), 20).convert("RGBA") for size in range(frames)
    ]
    first, *others = (image.convert("RGB") for image in images) if format == "JPEG" else images
    first.save(
        file := io.BytesIO(), format, **({"save_all": True, "append_images": others} if others else {})
    )
    return file.getvalue()


PICTURES = [picture(format, 1) for format in ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP")]
PICTURES += [picture(format, 2) for format in ("PNG", "GIF", "WEBP", "AVIF")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsed")


@pytest.mark.filterwarnings("ignore")
@thorough
@given(mutated(*PICTURES))
def test_a_damaged_picture(data):
    with suppress(SightrankError):
        assert prepare(data, 8).shape == (8, 8, 3)
        assert thumbnail(data, 8).startswith(b"\xff\xd8")


@thorough
@given(st.sampled_from(list(TYPES.values())), json_values)
def test_any_value_of_a_feature(kind, value):
    with suppress(SightrankError):
        kind.check(value, "features.any")
        assert isinstance(kind.parse(value), str | float | list | None)


@thorough
@given(mutated(SPEC), st.lists(mutated(b"train.seed=1", b'features.f.type="ads"', b"data.log=x"), max_size=1))
def test_a_damaged_spec(folder, text, overrides):
    path = folder / "spec.toml"
    for spec, changes in ((text, []), (SPEC, overrides)):
        path.write_bytes(spec)
        with suppress(SightrankError):
            assert load_spec(path, [change.decode(errors="replace") for change in changes]).data.log


@given(st.tuples(st.just("log.csv"), mutated(CSV)) | st.tuples(st.just("log.jsonl"), mutated(JSON_LINES)))
def test_a_damaged_table(folder, file):
    (path := folder / file[0]).write_bytes(file[1])
    kinds = {"ad_id": "id", "click": "label", "time": "moment", "price": "number", "tags": "list"}
    with suppress(SightrankError):
        table = Table(str(path), ["ad_id"])
        assert all(batch["ad_id"].null_count == 0 for batch in table.read(kinds))
        assert bool(table.faults()) == bool(table.bad_rows)
    with suppress(SightrankError):
        assert "[data]" in as_toml(draft(str(path), None, {}), folder)


@thorough
@given(
    mutated(b"postgresql://me:pw@127.0.0.1:1,[::1]:2/ads?sslmode=require", b"postgres://me@127.0.0.1:1/ads")
)
def test_a_damaged_database_url(url):
    """Making an engine opens no connection."""
    with suppress(SightrankError):
        assert create_engine(url.decode(errors="replace")).name == "postgresql"
