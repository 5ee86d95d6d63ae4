"""GCS and Azure emulators on loopback. Each has the bucket or container "bucket"."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.environment import AZURE_ACCOUNT, AZURE_KEY, azure_connection
from tests.support.s3 import reserved_port


def require(what, is_there):
    if not is_there:
        give_up = pytest.fail if os.environ.get("DIST_CKPT_TEST_EMULATORS") == "required" else pytest.skip
        give_up(f"needs {what}")


@contextlib.contextmanager
def gcs_server(*, enforce=True):
    """Yields the endpoint, and points STORAGE_EMULATOR_HOST at it. See gcs_emulator.py for `enforce`."""
    require("gcsfs and gcp-storage-emulator", all(map(importlib.util.find_spec, ("gcsfs", "gcp_storage_emulator"))))
    script = Path(__file__).with_name("gcs_emulator.py")
    with (
        _serving(lambda port: [sys.executable, script, str(port), *["enforce"] * enforce]) as endpoint,
        _variable("STORAGE_EMULATOR_HOST", endpoint),
    ):
        yield endpoint


@contextlib.contextmanager
def azure_server():
    """Yields the endpoint, and points AZURE_STORAGE_CONNECTION_STRING at it."""
    require("adlfs", importlib.util.find_spec("adlfs"))
    require("azurite-blob on PATH: npm install --global azurite", shutil.which("azurite-blob"))
    from azure.storage.blob import BlobServiceClient

    command = ["azurite-blob", "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with (
        _serving(
            lambda port: [*command, "--blobHost", "127.0.0.1", "--blobPort", str(port)],
            AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}",
        ) as endpoint,
        _variable("AZURE_STORAGE_CONNECTION_STRING", azure_connection(endpoint)),
    ):
        with BlobServiceClient.from_connection_string(azure_connection(endpoint), retry_total=0) as service:
            service.create_container("bucket")
        yield endpoint


@contextlib.contextmanager
def _variable(name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, value)
        yield


@contextlib.contextmanager
def _serving(command_for, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        reserved_port() as port,
        tempfile.TemporaryDirectory(prefix="emulator-") as folder,
        subprocess.Popen(command_for(port), cwd=folder, env=os.environ | variables, **quiet) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline, f"{server.args} did not start"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
