import tests.support.environment  # noqa: F401  # isort: skip

import functools
import gc
import importlib.util
import signal
import sys
import uuid

import botocore.loaders
import pytest
from hypothesis import HealthCheck, settings

from dist_ckpt.launcher.plan import find_start
from dist_ckpt.run.run import Run
from dist_ckpt.schedule.signals import SignalWatch
from dist_ckpt.storage import open_store
from tests.support import emulators, s3
from tests.support.disks import Disks

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# For speed alone: each new S3 client would parse the service's description again, and each full collection
# walks all of torch and Lightning.
_load_file = functools.cache(botocore.loaders.JSONFileLoader().load_file)
botocore.loaders.JSONFileLoader.load_file = staticmethod(_load_file)
gc.set_threshold(20_000, 20, 50)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in what it starts in the background


# These start first, so that no worker is left alone with a long test or a long wait at the end.
_LONG = [
    "test_torchrun",
    "test_pretrained",
    "test_demo",
    "test_install",
    "test_simulation",
    "test_layouts",
    "test_resume",
    "test_failures",
]


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # an xdist worker has no script, so its checkpoints would record no command
        main, spec = sys.modules["__main__"], importlib.util.find_spec("pytest.__main__")
        main.__spec__, main.__file__ = spec, spec.origin


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _LONG.index(item.path.stem) if item.path.stem in _LONG else len(_LONG))


def pytest_sessionfinish():
    gc.freeze()  # pytest's last collections take seconds, and xdist interrupts a worker that is slow to exit


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"S3 server for these tests: {s3.SERVER}")


@pytest.fixture(autouse=True)
def no_signal_outlives_a_test():
    """A SIGTERM in a job's last step is left for the next Checkpointer of the process to answer.

    Other libraries also install handlers, and leave them in place.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    SignalWatch().answer()


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3.s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3_location(s3_endpoint):
    return s3.new_s3_location()


@pytest.fixture(scope="session")
def gcs_endpoint():
    with emulators.gcs_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure_endpoint():
    with emulators.azure_server() as endpoint:
        yield endpoint


@pytest.fixture
def gcs_location(gcs_endpoint):
    return f"gs://bucket/{uuid.uuid4().hex}/run"


@pytest.fixture
def azure_location(azure_endpoint):
    return f"az://bucket/{uuid.uuid4().hex}/run"


@pytest.fixture
def sftp_server(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # paramiko would offer the developer's own keys
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    emulators.require("paramiko", importlib.util.find_spec("paramiko"))
    from tests.support.sftp import SftpServer

    with SftpServer(tmp_path / "sftp") as server:
        yield server


@pytest.fixture
def sftp_location(sftp_server):
    return f"{sftp_server.url}/run"


@pytest.fixture
def run(tmp_path):
    return str(tmp_path / "run")


@pytest.fixture(params=["disk", "s3"])
def location(request):
    """A new run, once on disk and once on the S3 server."""
    return request.getfixturevalue("run" if request.param == "disk" else "s3_location")


@pytest.fixture
def hand_over(monkeypatch):
    """Gives later jobs the environment that `dist-ckpt resume` would. With no run, it takes that away again."""

    def plan(run, step=None, backup=None):
        if run is None:
            monkeypatch.delenv("DIST_CKPT_RESUME", raising=False)
            return
        start = find_start(
            Run(open_store(run)), backup and Run(open_store(backup)), step, again=False, allow_empty=False
        )
        for name, value in start.handoff.environment().items():
            monkeypatch.setenv(name, value)

    return plan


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


@pytest.fixture
def cluster(tmp_path, run):
    from tests.local.support import Cluster

    return Cluster(tmp_path / "nodes", run)


@pytest.fixture
def local_dir(tmp_path):
    return tmp_path / "node [ü] 1"
