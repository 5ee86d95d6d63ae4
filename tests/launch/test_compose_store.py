"""The compose file's own server command and bucket set-up, run on loopback without a Docker engine."""

import contextlib
import os
import subprocess
import sys

import pytest

from dist_ckpt.errors import StorageError
from tests.launch.test_files import compose_services, needs
from tests.launch.watching import PATIENCE
from tests.support.runs import committed_steps, restore_tiny, save_steps
from tests.support.s3 import reserved_port

pytestmark = [pytest.mark.slow, needs("docker-compose"), needs("weed")]


@contextlib.contextmanager
def store_of(services, folder, ports):
    """Later flags override the file's, and change only the folder, the ports and the one public address."""
    server, bucket = services["s3"], services["bucket"]
    assert "-master.telemetry=false" in server["command"]
    moved = [f"-dir={folder}", "-s3.ip.bind=127.0.0.1", *(f"-{flag}={port}" for flag, port in ports.items())]
    script = bucket["command"][0].replace("$$", "$")
    for usual, part in ((9333, "master"), (8888, "filer")):
        script = script.replace(f":{usual}", f":{ports[f'{part}.port']}.{ports[f'{part}.port.grpc']}")
    options = {"cwd": folder, "env": {"PATH": os.environ["PATH"], "HOME": str(folder), **server["environment"]}}
    with subprocess.Popen([*server["entrypoint"], *server["command"], *moved], stdout=sys.stderr, **options) as process:
        try:
            subprocess.run([*bucket["entrypoint"], script], check=True, timeout=PATIENCE, **options)
            assert process.poll() is None
            yield
        finally:
            process.terminate()


def test_the_compose_file_s_store_keeps_checkpoints_across_a_restart(tmp_path, monkeypatch):
    services = compose_services()
    run, variables = services["node0"]["command"][0], services["node0"]["environment"]
    assert "-s3.port=" + variables["AWS_ENDPOINT_URL"].removeprefix("http://s3:") in services["s3"]["command"]
    with contextlib.ExitStack() as stack:
        flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {flag: stack.enter_context(reserved_port()) for flag in flags}
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, variables[name])
        with store_of(services, tmp_path, ports):
            save_steps(run, [1, 2, 3], keep_last=2)
        with store_of(services, tmp_path, ports):
            assert restore_tiny(run).step == 3
            save_steps(run, [4], keep_last=2)
            assert committed_steps(run) == [3, 4]
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
            with pytest.raises(StorageError):
                restore_tiny(run)
