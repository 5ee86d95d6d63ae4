import pytest

from tests.local.support import Cluster


@pytest.fixture
def cluster(tmp_path, run):
    return Cluster(tmp_path / "nodes", run)


@pytest.fixture
def local_dir(tmp_path):
    return tmp_path / "node [ü] 1"
