import shutil
from pathlib import Path

import pytest


@pytest.fixture
def thaw(tmp_path):
    """Gives a copy of a frozen folder, which the test may change."""
    return lambda name: shutil.copytree(Path(__file__).parent / name, tmp_path / name)
