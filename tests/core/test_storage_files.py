"""The same promises from a folder and from S3."""

import random

import pytest

from sightrank.errors import NotFound, Unavailable
from sightrank.settings import Settings
from sightrank.storage.bundles import DamagedBundle
from sightrank.storage.files import open_files, replacing
from sightrank.storage.workspace import Workspace
from tests.support.processes import free_port
from tests.support.stores import PASSWORD


@pytest.fixture(params=["folder", "s3"])
def url(request):
    return request.getfixturevalue("bucket_url") if request.param == "s3" else None


@pytest.fixture
def files(url, tmp_path):
    return open_files(url, tmp_path)


def test_files_are_written_listed_and_deleted_by_folder(files):
    for key in ("a/1/x", "a/1/y", "a/10/z"):
        files.write(key, key.encode())
    assert sorted(file[:2] for file in files.list("a/1")) == [("a/1/x", 5), ("a/1/y", 5)]
    for _ in range(2):
        files.delete("a/1/x")
        files.delete_all("a/1")
    assert [files.read(file.key) for file in files.list("a/")] == [b"a/10/z"]


def test_a_missing_file_is_not_found(files):
    assert not files.exists("a/b")
    for read in (files.read, files.local):
        with pytest.raises(NotFound):
            read("a/b")


def test_a_file_of_several_parts_arrives_whole(files, tmp_path):
    (source := tmp_path / "source").write_bytes(content := random.Random(0).randbytes(11 << 20))
    files.write("large/file", source)
    assert files.local("large/file").read_bytes() == content


def test_a_bundle_that_was_mended_is_fetched_again(url, tmp_path):
    workspace = Workspace(Settings(workspace=tmp_path / "workspace", storage_url=url))
    (source := tmp_path / "source").mkdir()
    (source / "graph").write_bytes(b"whole")
    bundle = workspace.bundles.publish("model", source, {})
    workspace.files.write(f"bundles/{bundle.id}/graph", b"who")
    with pytest.raises(DamagedBundle, match="graph does not match"):
        bundle.path("graph")
    workspace.files.write(f"bundles/{bundle.id}/graph", b"whole")
    assert bundle.path("graph").read_bytes() == b"whole"


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("ne")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "value"), [("AWS_ENDPOINT_URL", "http://127.0.0.1:{port}"), ("AWS_SECRET_ACCESS_KEY", "wrong")]
)
def test_a_bucket_out_of_reach_is_unavailable_and_never_empty(bucket_url, tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(port=free_port()))
    files = open_files(bucket_url, tmp_path)
    for use in (files.exists, files.local, lambda key: files.write(key, b""), lambda key: [*files.list(key)]):
        with pytest.raises(Unavailable, match="unreachable, or refused") as raised:
            use("a/b")
        assert PASSWORD not in str(raised.value)
