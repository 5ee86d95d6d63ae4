import pytest

from tests.support.disks import Disks


@pytest.fixture
def disks(monkeypatch):
    return Disks(monkeypatch)


@pytest.fixture
def backup(tmp_path):
    return str(tmp_path / "backup")


@pytest.fixture
def other_disk(tmp_path):
    """Where the same job keeps its run when it is given another node."""
    return str(tmp_path / "other-disk")
