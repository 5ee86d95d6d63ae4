"""GCS and Azure against their emulators, behind a proxy that misbehaves on request."""

import datetime
import json
import logging
import os
import random
import signal
import sys
import time
import traceback
import uuid

import pytest

from dist_ckpt import Checkpointer, StorageError, UsageError
from dist_ckpt.errors import MissingFileError
from dist_ckpt.storage import open_store, retries
from tests.support import emulators
from tests.support import proxy as proxies
from tests.support.commands import dist_ckpt
from tests.support.environment import azure_connection
from tests.support.proxy import ALWAYS, Proxy
from tests.support.ranks import Died, run_ranks
from tests.support.runs import committed_steps, entries, restore_tiny, save_steps
from tests.support.s3 import reserved_port
from tests.support.training import Trainer, assert_same

LARGE = random.Random(0).randbytes(9 * 2**20)
UPLOAD = "^(PUT|POST)"
on_gcs, on_azure = pytest.mark.xdist_group("gcs"), pytest.mark.xdist_group("azure")


class Cloud:
    def __init__(self, name, location, proxy):
        self.name, self.location, self.proxy = name, location, proxy
        self.options = self.options_for(proxy.options["endpoint_url"])

    def options_for(self, endpoint):
        return {"endpoint_url": endpoint} if self.name == "gcs" else {"connection_string": azure_connection(endpoint)}

    def open(self, deadline=60):
        """A store that has answered once."""
        store = open_store(self.location, self.options, deadline)
        assert store.names() == []
        self.proxy.requests.clear()
        return store


@pytest.fixture(params=[pytest.param("gcs", marks=on_gcs), pytest.param("azure", marks=on_azure)])
def cloud(request):
    with Proxy(request.getfixturevalue(f"{request.param}_endpoint")) as proxy:
        yield Cloud(request.param, request.getfixturevalue(f"{request.param}_location"), proxy)


def read_range(store, offset, size):
    buffer = memoryview(bytearray(size))
    return store.read_into("file", offset, [buffer]), bytes(buffer)


@pytest.mark.slow
def test_save_kill_resize_and_backup(cloud, run, other_disk):
    def killed(rank):
        trainer = Trainer("fsdp")
        with Checkpointer(cloud.location, trainer.state) as ckpt:
            ckpt.save(trainer.train(2).step)
            if rank == 1:  # its tensors are uploaded, and its receipt is not
                kind = type(open_store(cloud.location))
                write = kind.write
                kind.write = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
            with pytest.raises(Exception, match=r"[Rr]ank 1"):
                ckpt.save(trainer.train(4).step)

    def uninterrupted(rank):
        return Trainer("fsdp").train(2).snapshot()

    def resumed(rank, location, until, options):
        trainer = Trainer("fsdp", seed=9)
        with Checkpointer(location, trainer.state, keep_last=1, **options) as ckpt:
            trainer.resume(ckpt)
            found = trainer.snapshot()
            ckpt.save(trainer.train(until).step)
        return found, trainer.snapshot()

    assert run_ranks(3, killed, may_die=True)[1] == Died(-signal.SIGKILL)
    assert [(entry.id.step, entry.committed) for entry in entries(cloud.location)] == [(2, True), (4, False)]
    found, saved = run_ranks(2, resumed, cloud.location, 5, {})[0]
    assert_same(found, run_ranks(3, uninterrupted)[0])
    assert [entry.id.step for entry in entries(cloud.location)] == [5]

    found, saved_later = run_ranks(3, resumed, run, 6, {"backup_to": cloud.location})[0]
    assert_same(found, saved)
    assert_same(run_ranks(2, resumed, other_disk, 7, {"backup_to": cloud.location})[0][0], saved_later)


@pytest.mark.slow
def test_the_commands(cloud, run, other_disk, caplog):
    save_steps(run, [1, 2])
    option = ["--storage-option", "=".join(*cloud.options.items())]
    assert dist_ckpt("backup", run, cloud.location + "/", *option).code == 0
    listed = dist_ckpt("list", cloud.location, "--json", *option)
    assert listed.code == 0 and f"{cloud.location}/step-00000002" in listed.out
    assert dist_ckpt("verify", cloud.location, *option).code == 0
    assert dist_ckpt("backup", cloud.location, other_disk, *option).code == 0
    assert restore_tiny(other_disk).step == 2 and cloud.proxy.requests
    save_steps(cloud.location, [3])
    assert "create-if-absent" not in caplog.text


def test_a_missing_bucket_is_an_error_and_is_never_created(cloud, run):
    mistyped = cloud.location.replace("bucket", "bukket")
    store = open_store(mistyped)
    calls = [lambda: store.put("a", b"x"), lambda: store.create("a", b"x"), lambda: store.delete("a")]
    for call in [*calls, lambda: store.read("a", 9), lambda: read_range(store, 0, 1), store.names]:
        with pytest.raises(StorageError, match=r"(bucket|container) does not exist") as raised:
            call()
        assert not isinstance(raised.value, MissingFileError)
    with pytest.raises(StorageError, match="may not be a fresh run"):
        restore_tiny(run, backup_to=mistyped)


@pytest.mark.parametrize("status", [200, 401, 403, 404])
def test_a_refusal_or_a_web_page_never_looks_empty_or_missing(cloud, status):
    rule = cloud.proxy.add((status, None), times=ALWAYS)
    store = open_store(cloud.location, cloud.options)
    for call in (store.names, lambda: store.read("file", 99), lambda: read_range(store, 0, 1)):
        with pytest.raises(StorageError) as raised:
            call()
        assert not isinstance(raised.value, MissingFileError) and "It was tried" not in str(raised.value)
    assert rule.hits


def test_a_false_404_is_tried_again(cloud):
    store = cloud.open()
    store.put("file", b"data")
    rule = cloud.proxy.add((404, None), "^GET .*file")
    assert store.read("file", 9) == b"data" and rule.hits == 1


def test_a_gateway_without_a_route_is_waited_for_at_a_ranks_first_request(cloud):
    store, rule = open_store(cloud.location, cloud.options), cloud.proxy.add((404, None), UPLOAD, 2)
    store.vouch()
    store.put("file", b"data")
    assert (rule.hits, store.read("file", 4)) == (2, b"data")


def test_a_refused_create_is_told_from_other_errors(cloud):
    store = cloud.open()
    assert store.create("file", b"data") and not store.create("file", LARGE if cloud.name == "azure" else b"other")
    cloud.proxy.add(403, UPLOAD)
    with pytest.raises(StorageError, match="access refused"):
        store.honours_create("file", b"data")
    lost = cloud.proxy.add("lost reply", UPLOAD)
    assert store.create("other", b"data") and lost.hits == 1


def test_a_job_needs_only_objects_and_a_read_is_one_request(cloud):
    forbidden = cloud.proxy.add(403, r"/b(/bucket)?/?(\?|$)|storageLayout|restype=(container$|account)", ALWAYS)
    save_steps(cloud.location, [1, 2], keep_last=1, storage_options=cloud.options)
    store = open_store(cloud.location, cloud.options)
    store.put("file", b"0123456789")
    cloud.proxy.requests.clear()
    assert store.read("file", 10) == b"0123456789" and read_range(store, 5, 3) == (10, b"567")
    assert len(cloud.proxy.requests) == 2 and not forbidden.hits


def test_a_listing_of_many_pages(cloud):
    store, names = cloud.open(), [f"{number:02}" for number in range(12)]
    for name in names:
        store.put(name if int(name) % 2 else f"{name}/file", b"x")
    assert (sorted(store.names()), store.sizes()) == (names, dict.fromkeys(names[1::2], 1))


@pytest.mark.parametrize("data", [LARGE[:5000], pytest.param(LARGE, marks=pytest.mark.slow)], ids=["small", "large"])
def test_the_server_refuses_a_flipped_bit(cloud, monkeypatch, data):
    forward, flips = proxies._Handler._forward, [1]

    def flipping(handler, upstream, body):
        if len(body) >= 5000 and flips[0] > 0:
            flips[0] -= 1
            body = body[:2500] + bytes([body[2500] ^ 1]) + body[2501:]
        return forward(handler, upstream, body)

    monkeypatch.setattr(proxies._Handler, "_forward", flipping)
    store = cloud.open()
    store.put("file", data)
    assert flips == [0] and store.read("file", len(data)) == data
    flips[0] = ALWAYS
    with pytest.raises(StorageError):
        store.with_deadline(0.5).put("other", data)
    assert store.names() == ["file"]


@pytest.mark.parametrize("fault", [(429, None), 503, (502, None), (401, None), "reset", "cut reply"], ids=str)
def test_passing_failures_are_retried_without_the_global_generator(cloud, monkeypatch, fault):
    monkeypatch.setattr(uuid, "_generate_time_safe", None)  # without libuuid, uuid1 draws from it
    store, before = cloud.open(), random.getstate()
    calls = [lambda: store.put("file", b"data"), store.sizes, lambda: store.read("file", 9)]
    for call, expected in zip([*calls, lambda: store.delete("file")], [None, {"file": 4}, b"data", None], strict=True):
        rule = cloud.proxy.add(fault, times=1 if fault == "cut reply" else 2)
        assert call() == expected and rule.hits
        cloud.proxy.heal()
    assert store.names() == [] and random.getstate() == before


@pytest.mark.slow
def test_a_stalled_request_is_made_again(cloud, monkeypatch):
    store = cloud.open()
    stall, silence = cloud.proxy.add("stall", UPLOAD), cloud.proxy.add("silence", "^GET")
    monkeypatch.setattr(store, "_silence", lambda verb="": 30 if stall.hits else 0.3)
    store.put("file", LARGE * 2)
    monkeypatch.setattr(store, "_silence", lambda verb="": 30 if silence.hits else 0.3)
    assert store.sizes() == {"file": 2 * len(LARGE)} and (stall.hits, silence.hits) == (1, 1)


def test_a_wrong_endpoint_does_not_wait_for_the_deadline(cloud, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.2)
    with reserved_port() as port, pytest.raises(StorageError, match="Check the endpoint"):
        open_store(cloud.location, cloud.options_for(f"http://127.0.0.1:{port}"), deadline=3600).names()


@pytest.mark.parametrize("name", ["trial#2", "a?generation=1", "a?versionid=1", "%41 +é", "a::b", "run?#"])
def test_a_name_is_literal_and_its_url_opens_it_again(cloud, name):
    location = f"{cloud.location}/{name}"
    store = open_store(location + "/")
    store.put("folder/file", b"data")
    assert store.url == location and store.parent().names() == [name]
    assert open_store(store.child("folder").url).read("file", 9) == b"data"


def test_a_run_that_the_driver_wrote_is_found(cloud, run):
    import fsspec

    save_steps(run, [1])
    filesystem, root = fsspec.core.url_to_fs(f"{cloud.location}/é #2 %41", skip_instance_cache=True)
    for folder, _, files in os.walk(run):
        for name in files:
            with open(f"{folder}/{name}", "rb") as file:
                filesystem.pipe_file(f"{root}{folder.removeprefix(run)}/{name}", file.read())
    assert restore_tiny(f"{cloud.location}/é #2 %41").step == 1


def test_a_cache_in_the_url_is_kept_and_serves_nothing_stale(cloud):
    location = f"simplecache::{cloud.location}"
    store = open_store(location, {cloud.location.partition(":")[0]: cloud.options})
    for data in (b"first", b"second"):
        open_store(cloud.location).put("file", data)
        assert store.read("file", 9) == data
    assert store.url == location and cloud.proxy.requests


@on_azure
def test_azure_s_forms_of_url(azure_location, caplog):
    save_steps(azure_location, [1])
    path, host = azure_location.removeprefix("az://bucket"), "account.dfs.core.windows.net"
    for start in (f"abfs://bucket@{host}", f"abfss://bucket@{host}", f"abfs://{host}/bucket", "ABFS://bucket"):
        assert restore_tiny(start + path).location.startswith(f"{start}{path}/step-")
    assert "in the account" not in caplog.text
    assert open_store(f"abfs://bucket@other.dfs.core.windows.net{path}").names() and "in the account" in caplog.text


@on_azure
def test_a_run_that_azure_s_driver_put_under_another_name(azure_location):
    save_steps(azure_location, [1])
    with pytest.raises(StorageError, match=f"read that URL as {azure_location}, which holds a run"):
        restore_tiny(azure_location + "#")


@on_azure
def test_a_wrong_key_gives_azure_s_own_message(azure_location, azure_endpoint):
    options = {"connection_string": azure_connection(azure_endpoint, key="d3Jvbmc=")}
    with pytest.raises(StorageError, match=r"access refused \(403 Auth.*signature"):
        restore_tiny(azure_location, storage_options=options)


@on_azure
def test_a_sas_token_is_given_to_the_driver_and_never_shown(azure_location, monkeypatch):
    import adlfs

    seen, driver = {}, adlfs.AzureBlobFileSystem
    monkeypatch.setattr(adlfs, "AzureBlobFileSystem", lambda **options: seen.update(options) or driver(**options))
    save_steps(azure_location, [1])
    assert restore_tiny(f"{azure_location}?sv=2024&sig=a/b%3D").location.startswith(f"{azure_location}/step-")
    assert seen["sas_token"] == "sv=2024&sig=a/b%3D"


@on_azure
def test_a_traceback_shows_no_sas_token(azure_location):
    from azure.core.exceptions import ServiceRequestError

    async def request():
        raise ServiceRequestError(f"Connection timeout to host {azure_location}?sv=2024&sig={token}")

    token = uuid.uuid4().hex
    with pytest.raises(OSError, match="Connection timeout") as raised:
        open_store(azure_location)._send(request())
    assert token not in "".join(traceback.format_exception(raised.value))


@on_azure
def test_an_empty_folder_of_a_hierarchical_account_is_removed(azure_location):
    store = open_store(azure_location)
    store.put("file", b"data")
    store._wait(store._client().upload_blob(store._key("folder"), b"", metadata={"hdi_isfolder": "true"}))
    for name in ("file", "folder", "absent"):
        store.remove_folder(name)
    assert store.names() == ["file"]


@on_azure
def test_renewing_an_azure_token_leaves_the_global_generator_alone(azure_location):
    from azure.core.credentials import AccessTokenInfo
    from azure.core.pipeline.policies import BearerTokenCredentialPolicy

    class Credential:
        def get_token_info(self, *scopes, options=None):
            return AccessTokenInfo("dummy", int(time.time()) + 3600)

    open_store(azure_location).names()
    before = random.getstate()
    BearerTokenCredentialPolicy(Credential(), "scope")._request_token("scope")
    assert random.getstate() == before


@on_gcs
def test_renewing_a_gcs_token_is_retried_and_leaves_the_global_generator_alone(gcs_location, gcs_endpoint, monkeypatch):
    from google.oauth2.credentials import Credentials

    with Proxy(gcs_endpoint) as issuer:
        address = issuer.options["endpoint_url"]
        token = Credentials("dummy", refresh_token="dummy", token_uri=address, client_id="id", client_secret="dummy")
        token.expiry = datetime.datetime(2100, 1, 1)
        store = open_store(gcs_location, {"token": token})
        store.put("file", b"data")
        replies = iter([(503, {}), (400, {"error": "busy"})])

        def issue(handler, upstream, body):
            status, reply = next(replies, (200, {"access_token": "renewed", "expires_in": 3600}))
            return status, [("Content-Length", len(json.dumps(reply)))], json.dumps(reply).encode()

        monkeypatch.setattr(proxies._Handler, "_forward", issue)
        token.token, before = None, random.getstate()
        assert store.read("file", 9) == b"data"
    assert token.token == "renewed" and len(issuer.requests) == 3 and random.getstate() == before


@on_gcs
def test_a_rank_looks_again_for_gcs_credentials_that_it_did_not_find(gcs_location, gcs_endpoint, monkeypatch):
    from gcsfs.credentials import GoogleCredentials

    searches = []
    monkeypatch.setattr(GoogleCredentials, "connect", lambda self, method: searches.append(method))
    with Proxy(gcs_endpoint) as proxy:
        proxy.add((401, None), times=2)
        store = open_store(gcs_location, proxy.options | {"token": None})
        with pytest.raises(StorageError, match="no credentials were found"):
            store.names()
        store.vouch()
        assert store.names() == [] and len(searches) == 3


@on_gcs
def test_a_gcs_server_that_ignores_the_condition_gives_the_warning(caplog):
    with emulators.gcs_server(enforce=False), caplog.at_level(logging.WARNING):
        save_steps("gcs://bucket/run", [1])
        assert committed_steps("gcs://bucket/run") == [1]
    assert "gcs://bucket/run ignores create-if-absent" in caplog.text


@pytest.mark.parametrize("scheme", ["gs", "gcs", "az", "abfs", "abfss", "simplecache::gs", "zip://run::az"])
def test_a_missing_driver_names_its_extra(monkeypatch, scheme):
    for module in ("gcsfs", "adlfs"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=r"pip install .*\[gcs\]" if "g" in scheme else r"pip install .*\[azure\]"):
        open_store(f"{scheme}://bucket/run")


def test_the_tests_own_defaults_stay_on_loopback():
    """Reads settings only. gcsfs and adlfs turn to a metadata address where these are missing."""
    import fsspec

    assert fsspec.config.conf["gs"]["token"] == fsspec.config.conf["gcs"]["token"] == "anon"
    assert {os.environ[name] for name in ("NO_GCE_CHECK", "GCSFS_NO_TELEMETRY", "AZURE_STORAGE_ANON")} == {"true"}
    for name in ("STORAGE_EMULATOR_HOST", "AZURE_STORAGE_CONNECTION_STRING"):
        assert "http://127.0.0.1:" in os.environ[name]
