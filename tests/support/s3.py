"""An S3 server on loopback: MinIO when it is on PATH, and moto otherwise."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid

import botocore.config
import botocore.exceptions
import botocore.session

from tests.support.environment import ACCESS_KEY, SECRET_KEY

SERVER = "MinIO" if shutil.which("minio") else "moto"


@contextlib.contextmanager
def reserved_port():
    """A port for a server in another process.

    Linux gives a port that stays bound to no other test, and lets a server that sets SO_REUSEADDR listen on it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def client(endpoint):
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    return botocore.session.Session().create_client("s3", endpoint_url=endpoint, config=config)


@contextlib.contextmanager
def s3_server(folder=None):
    """Yields the endpoint, and sets AWS_ENDPOINT_URL to it. The bucket "bucket" exists."""
    with (
        reserved_port() as port,
        reserved_port() as console,
        tempfile.TemporaryDirectory(prefix="s3-", dir=folder) as data,
    ):
        endpoint = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if SERVER == "MinIO":
            command = ["minio", "server", f"{data}/data", "--certs-dir", f"{data}/certs", "--quiet"]
            command += ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{console}"]
        settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "MINIO_UPDATE": "off"}
        settings |= {"MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        before = os.environ["AWS_ENDPOINT_URL"]
        with subprocess.Popen(command, env={**os.environ, **settings}, **quiet) as server:
            try:
                _make_bucket(endpoint, server)
                os.environ["AWS_ENDPOINT_URL"] = endpoint
                yield endpoint
            finally:
                os.environ["AWS_ENDPOINT_URL"] = before
                server.kill()


def _make_bucket(endpoint, server):
    s3, deadline = client(endpoint), time.monotonic() + 90
    while True:
        try:
            s3.create_bucket(Bucket="bucket")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            return


def new_s3_location():
    return f"s3://bucket/{uuid.uuid4().hex}/run"
