import os
from pathlib import Path

import pytest

from sightrank.settings import Settings
from sightrank.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(Settings(workspace=tmp_path / "workspace"))


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    from tests.support.backbones import tiny_backbones

    return tiny_backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SIGHTRANK_TEST_DATA"):
        pytest.skip("SIGHTRANK_TEST_DATA does not name the real data")
    return Path(os.environ["SIGHTRANK_TEST_DATA"])
