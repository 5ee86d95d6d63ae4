"""S3 through a proxy that misbehaves: what is retried, what fails at once, and what the server checks."""

import asyncio
import gc
import queue
import random
import re
import signal
import subprocess
import sys
import threading
import types

import fsspec.asyn
import pytest
from aiobotocore.session import ClientCreatorContext
from botocore.exceptions import NoCredentialsError

from dist_ckpt import Checkpointer, StorageError
from dist_ckpt.errors import MissingFileError
from dist_ckpt.storage import network, open_store, retries
from dist_ckpt.storage.s3 import client
from dist_ckpt.storage.s3 import store as s3_store
from dist_ckpt.storage.s3.upload import Uploader
from tests.support import s3
from tests.support.commands import dist_ckpt
from tests.support.environment import ACCESS_KEY, SECRET_KEY
from tests.support.proxy import ALWAYS, Proxy
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, restore_tiny, save_steps, tiny_state

DATA = random.Random(0).randbytes(200_000)
needs_minio = pytest.mark.skipif(s3.SERVER != "MinIO", reason="moto checks neither checksums nor credentials")


@pytest.fixture
def proxy(s3_endpoint):
    with Proxy(s3_endpoint) as proxy:
        yield proxy


@pytest.fixture
def store(s3_location, proxy):
    """One that has worked, as a job's has."""
    store = open_store(s3_location, proxy.options)
    store.put("first", b"1")
    return store


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.005)
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.3)


PASSING = [500, 503, 409, "reset", "lost reply", "cut reply", (408, None), (429, None), (502, None), (520, None)]
PASSING += [(524, None), (400, "RequestTimeout"), (400, "Throttling"), (403, "RequestLimitExceeded")]
PASSING += [(400, "SlowDownWrite"), (400, "TooManyRequests"), (404, None)]


@pytest.mark.parametrize("fault", PASSING, ids=str)
def test_requests_outlast_a_passing_fault(store, proxy, fault):
    patterns = ("PUT.*file", "PUT.*new", "GET [^?]*file", "delimiter", "DELETE")
    rules = [proxy.add(fault, pattern) for pattern in patterns]
    store.put("file", DATA)
    assert store.create("new", b"mine")
    buffer = memoryview(bytearray(150_000))
    assert (store.read_into("file", 7, [buffer]), buffer) == (200_000, DATA[7:150_007])
    store.delete("first")
    assert store.sizes() == {"file": 200_000, "new": 4}
    assert [rule.hits for rule in rules] == [1] * 5


@pytest.mark.parametrize("fault", [503, "reset"])
def test_only_the_deadline_ends_the_tries(store, proxy, fault, caplog, monkeypatch):
    monkeypatch.setattr(retries, "_QUIET_SECONDS", 0.0)
    monkeypatch.setattr(retries, "_WARNING_INTERVAL", 3600.0)  # however slow the machine is, there is one warning
    state = random.getstate()
    rule = proxy.add(fault, "PUT", 100)
    store.put("file", b"data")
    warnings = [text for text in caplog.messages if store.url in text and "Trying again for up to" in text]
    assert (rule.hits, store.read("file", 4), len(warnings)) == (100, b"data", 1)
    assert random.getstate() == state
    proxy.add(503, "PUT", ALWAYS)
    with pytest.raises(StorageError, match=r"503 SlowDown: injected\. It was tried \d+ times"):
        store.with_deadline(1.0).put("file", b"data")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((400, "InvalidStorageClass"), "400 InvalidStorageClass: injected"),
        ((403, "InvalidObjectState"), "403 InvalidObjectState: injected"),
        ((503, "QuotaExceeded"), "QuotaExceeded"),
        (507, "507"),
    ],
    ids=str,
)
def test_a_refusal_is_not_repeated_and_keeps_the_servers_words(store, proxy, fault, message):
    rule = proxy.add(fault, "PUT", ALWAYS)
    with pytest.raises(StorageError, match=message) as caught:
        store.put("file", b"data")
    assert (rule.hits, caught.value.is_full) == (1, message in ("507", "QuotaExceeded"))


def test_an_outage_at_a_ranks_first_request_is_waited_out(s3_location, proxy):
    def job(rank):
        with Checkpointer(s3_location, tiny_state(), storage_options=proxy.options) as ckpt:
            ckpt.save(1)

    def restart(rank):
        with Checkpointer(f"{s3_location}-2", tiny_state(), storage_options=proxy.options) as ckpt:
            return ckpt.restore(source=s3_location).step

    rules = [proxy.add("reset", "PUT.*rank-00001", 150)]  # far longer than a mistyped endpoint gets
    run_ranks(2, job)
    rules += [proxy.add("reset", "GET.*rank-00001.*json", 150)]
    assert run_ranks(2, restart) == [1, 1] and [rule.hits for rule in rules] == [150, 150]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reset", "Check the endpoint"),
        ("silence", "no answer in 0.5 s"),
        ((502, None), "answered 502.*Check the endpoint"),
        ((404, None), "answered 404.*Check the endpoint"),
        ((200, None), "not an S3 server's"),
    ],
    ids=str,
)
@pytest.mark.timeout(100)
def test_a_wrong_endpoint_fails_when_the_run_is_opened(s3_location, proxy, fault, message, monkeypatch):
    monkeypatch.setattr(s3_store, "_FIRST_PAGE_SECONDS", 0.5 if fault == "silence" else 30)
    proxy.add(fault, "", ALWAYS)
    with pytest.raises(StorageError, match=message):
        Checkpointer(s3_location, tiny_state(), storage_options=proxy.options)


def test_a_store_that_throttles_when_the_run_is_opened_is_waited_for(s3_location, proxy):
    rules = [proxy.add(503, "", 100), proxy.add("reset", "", 100)]
    assert open_store(s3_location, proxy.options).names() == [] and [rule.hits for rule in rules] == [100, 100]


@needs_minio
@pytest.mark.parametrize(
    ("options", "message"),
    [({"key": "nobody", "secret": SECRET_KEY}, "does not exist in our"), ({"key": ACCESS_KEY, "secret": "x"}, "match")],
)
def test_wrong_credentials_fail_at_the_first_request(s3_location, proxy, options, message):
    with pytest.raises(StorageError, match=f"access refused.*{message}"):
        Checkpointer(s3_location, tiny_state(), storage_options=options | proxy.options)
    assert len(proxy.requests) == 1


def test_a_mistyped_bucket_is_an_error_and_is_not_created(s3_endpoint):
    with pytest.raises(StorageError, match=r"the bucket does not exist \(404 NoSuchBucket: The specified"):
        save_steps("s3://bukcet/run", [1])
    assert "bukcet" not in [one["Name"] for one in s3.client(s3_endpoint).list_buckets()["Buckets"]]


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId"), 403], ids=str)
def test_rotated_credentials_are_read_again(s3_location, proxy, tmp_path, monkeypatch, refusal):
    def issue(key):
        (tmp_path / "new").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=secret\n")
        (tmp_path / "new").replace(tmp_path / "credentials")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issue("old-key")
    proxy.add("accept the key", times=ALWAYS)
    with Checkpointer(s3_location, tiny_state(2), storage_options=proxy.options) as ckpt:
        ckpt.save(1)
        proxy.heal()
        refused, accepted = proxy.add(refusal, "", ALWAYS, key="old-key"), proxy.add("accept the key", times=ALWAYS)
        rotation = threading.Timer(0.0 if refusal == 403 else 0.5, issue, ["new-key"])  # the new ones may come late
        rotation.start()
        if refusal == 403:
            rotation.join()
        ckpt.save(2)
    assert refused.hits and accepted.hits and restore_tiny(s3_location, storage_options=proxy.options).step == 2


@needs_minio
@pytest.mark.parametrize("crc32", [None, "ignore CRC32", 501, (400, "InvalidArgument")], ids=str)
def test_a_bit_that_flips_on_the_way_is_never_committed(s3_location, proxy, crc32):
    if crc32:
        proxy.add(crc32, "PUT", ALWAYS, header="x-amz-checksum-crc32")
    rules = [proxy.add("flip", f"PUT.*{name}", 2) for name in ("generations/", "safetensors", "rank.*json", "manifest")]
    save_steps(s3_location, [1], storage_options=proxy.options)
    assert [rule.hits for rule in rules] == [2] * 4
    assert dist_ckpt("verify", s3_location).code == 0


@needs_minio
def test_the_users_own_checksum_and_options_reach_the_server(s3_location, proxy):
    extra = {"ChecksumAlgorithm": "SHA256", "StorageClass": "REDUCED_REDUNDANCY"}
    store = open_store(s3_location, {"s3_additional_kwargs": extra, "requester_pays": True, **proxy.options})
    rules = [proxy.add("flip", "PUT", header="x-amz-checksum-sha256")]
    rules += [proxy.add(503, "PUT", header="x-amz-storage-class")]
    rules += [proxy.add(503, verb, header="x-amz-request-payer") for verb in ("PUT", "GET.*file", "list-type")]
    store.put("file", DATA)
    assert (store.read("file", len(DATA)), store.names()) == (DATA, ["file"])
    assert [rule.hits for rule in rules] == [1] * 5


def test_an_upload_that_stalls_is_sent_again(s3_location, proxy):
    store, data = open_store(s3_location, {"config_kwargs": {"read_timeout": 2}, **proxy.options}, 40), DATA * 200
    store.vouch()
    rule = proxy.add("stall", "PUT")
    store.put("file", data)
    assert rule.hits == 1 and open_store(s3_location).read("file", len(data)) == data


def test_a_silent_server_costs_one_deadline_and_leaves_no_upload(s3_location, s3_endpoint, proxy):
    proxy.add("silence", "", ALWAYS)
    with pytest.raises(StorageError, match="Cannot write"):
        open_store(s3_location, proxy.options, 1.0).put("file", DATA)
    assert open_store(s3_location).names() == []
    assert not s3.client(s3_endpoint).list_multipart_uploads(Bucket="bucket").get("Uploads")


@pytest.mark.parametrize("request_line", ["PUT.*manifest", "GET.*manifest", "GET.*safetensors"])
def test_a_gateways_page_is_neither_a_commit_nor_damage(s3_location, proxy, request_line):
    save_steps(s3_location, [1])
    rule = proxy.add((200, None), request_line, 4)
    save_steps(s3_location, [2], keep_last=1, storage_options=proxy.options)
    assert restore_tiny(s3_location, storage_options=proxy.options).step == 2 and rule.hits == 4


def test_a_web_page_is_told_from_a_file():
    def is_page(key, request_id="", **reply):
        return client._is_web_page({"ResponseMetadata": {"RequestId": request_id}, **reply}, key)

    html = {"ETag": "1", "ContentType": "text/html; charset=utf-8"}
    assert is_page("manifest.json", **html)
    assert not (is_page("report.html", **html) or is_page("file", ETag="1") or is_page("file", "id"))


def test_a_gateway_without_a_route_is_waited_for_at_a_ranks_first_request(s3_location, proxy):
    store, rule = open_store(s3_location, proxy.options), proxy.add((404, None), "PUT", 3)
    store.vouch()
    store.put("file", b"data")
    assert (rule.hits, store.read("file", 4)) == (3, b"data")


def test_ctrl_c_stops_a_request_that_uses_the_callers_memory(request):
    stopped = []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    async def slow():
        try:
            await asyncio.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(30)
        finally:
            stopped.append(True)

    with pytest.raises(KeyboardInterrupt):
        network.finish(slow(), 60, "")
    assert stopped


def test_a_404_without_a_code_means_missing_only_if_the_listing_agrees(store, proxy):
    proxy.add((404, None), "GET [^?]*$", 3)
    assert store.read("first", 1) == b"1"
    proxy.add((404, None), "GET [^?]*$", ALWAYS)
    with pytest.raises(MissingFileError):
        store.read("firs", 1)


def test_odd_replies_to_a_deletion(store, proxy, monkeypatch):
    proxy.add((404, "NoSuchKey"), "DELETE.*absent")
    store.delete("absent")
    call = client.Client.call

    async def refusing(self, method, **arguments):
        if method == "delete_objects":
            return {"Errors": [{"Key": one["Key"], "Code": "SlowDown"} for one in arguments["Delete"]["Objects"]]}
        return await call(self, method, **arguments)

    monkeypatch.setattr(client.Client, "call", refusing)
    store.delete_many(["first"])
    assert store.names() == []


def test_a_server_that_ignores_ranges_is_refused(store, monkeypatch):
    call = client.Client.call
    monkeypatch.setattr(client.Client, "call", lambda self, method, **request: call(self, method, Key=request["Key"]))
    with pytest.raises(StorageError, match="ignores ranged requests"):
        store.read_into("first", 0, [memoryview(bytearray(1))])


def test_a_listing_that_is_cut_short_is_not_taken_for_the_whole(store, monkeypatch):
    async def pages(self, **query):
        yield {"IsTruncated": True}

    monkeypatch.setattr(client.Client, "pages", pages)
    with pytest.raises(StorageError, match="cut a listing short"):
        store.names()


def test_credentials_that_vanish_for_a_moment_are_waited_for(store, monkeypatch):
    failures, call = [NoCredentialsError(), RuntimeError("refreshed credentials are still expired")], client.Client.call

    async def failing(self, method, **arguments):
        if failures:
            raise failures.pop()
        return await call(self, method, **arguments)

    monkeypatch.setattr(client.Client, "call", failing)
    assert (store.read("first", 1), failures) == (b"1", [])


def test_an_upload_that_is_slow_but_moves_is_not_a_stall(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(network, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    class SlowClient:
        options = frozenset(["ChecksumAlgorithm"])
        received = b""

        async def call(self, method, **request):
            while data := request["Body"].read(1):
                self.received, clock.now = self.received + data, clock.now + 0.008
                await asyncio.sleep(0.02)

    asyncio.run(Uploader(silence=0.01).put(slow := SlowClient(), [memoryview(b"abcdef")], {}))
    assert slow.received == b"abcdef"


@pytest.fixture
def small_pages(monkeypatch):
    pages = client.Client.pages
    monkeypatch.setattr(client.Client, "pages", lambda self, **query: pages(self, **{"MaxKeys": 3, **query}))


def test_a_listing_goes_on_from_the_page_that_failed(store, proxy, small_pages):
    for number in range(4):
        store.put(f"file {number}", b"")
        store.put(f"folder+{number}/é", b"")
    proxy.requests.clear()
    proxy.add(503, "continuation-token", 2)
    assert store.names() == [*(f"file {n}" for n in range(4)), "first", *(f"folder+{n}" for n in range(4))]
    assert len(proxy.requests) == 3 + 2


def test_a_store_that_gave_one_page_is_no_mistyped_endpoint(store, s3_location, proxy, small_pages):
    store.map(lambda name: store.put(name, b""), list("abcd"))
    rule = proxy.add("reset", "continuation-token", 150)
    assert (len(open_store(s3_location, proxy.options).names()), rule.hits) == (5, 150)


def test_the_listing_by_key_ends_on_a_server_that_ignores_start_after(store, monkeypatch):
    store.map(lambda name: store.put(name, b""), [*(f"a/{number}" for number in range(7)), "b/0"])
    pages = client.Client.pages

    def ignoring(self, **query):
        return pages(self, MaxKeys=3, **{name: value for name, value in query.items() if name != "StartAfter"})

    monkeypatch.setattr(client.Client, "pages", ignoring)
    assert store.with_deadline(30)._list("", s3_store.Listing.by_key).names == ["first", "a", "b"]


@pytest.fixture
def versioned(s3_endpoint, request):
    bucket = re.sub("[^a-z]", "", request.node.name)[-50:]
    s3.client(s3_endpoint).create_bucket(Bucket=bucket)
    s3.client(s3_endpoint).put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    return f"s3://{bucket}/run"


@pytest.mark.slow
def test_cost_does_not_grow_in_a_versioned_bucket(versioned, proxy):
    def requests_after(steps):
        keep = {"keep_last": 2, "keep_every": 1000}
        save_steps(versioned, steps, **keep)
        proxy.requests.clear()
        save_steps(versioned, [steps[-1] + 1, steps[-1] + 2], storage_options=proxy.options, **keep)
        address = f"endpoint_url={proxy.options['endpoint_url']}"
        assert dist_ckpt("list", versioned, "--storage-option", address).code == 0
        return len(proxy.requests)

    assert requests_after(range(1000, 1012)) == requests_after(range(1014, 1040))
    assert committed_steps(versioned) == [1000, 1040, 1041]


def test_the_listing_without_deleted_folders_skips_through_large_ones(versioned, proxy, small_pages):
    store, live = open_store(versioned, proxy.options), ["b", "b0", "b1 é", "y"]
    for name in "acdefghijklmnopqrs":
        store.put(f"{name}/file", b"")
        store.delete(f"{name}/file")
    store.put("b00", b"")
    store.map(lambda path: store.put(path, b""), [f"{name}/{number}" for name in live for number in range(12)])
    proxy.requests.clear()
    assert sorted(store.live_names()) == sorted([*live, "b00"])
    assert sum("delimiter" not in request and "max-keys=3" in request for request in proxy.requests) <= len(live) + 1


@pytest.mark.parametrize(
    ("location", "request_line"),
    [
        ("s3://tenant:bucket/a/run", "http://s3.test/tenant%3Abucket/a/run/file"),
        (
            "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/team/a/run/",
            "http://team-123456789012.s3.test/a/run/file",
        ),
    ],
)
def test_buckets_with_unusual_names(proxy, location, request_line):
    """The proxy answers for the made-up host, whose name is never looked up."""
    options = {"endpoint_url": "http://s3.test", "config_kwargs": {"proxies": {"http": proxy.options["endpoint_url"]}}}
    proxy.add((404, "NoSuchKey"), "", ALWAYS)
    store = open_store(location, options)
    with pytest.raises(MissingFileError):
        store.read("file", 1)
    assert (store.url, proxy.requests) == (location.rstrip("/"), [f"GET {request_line}"])


def test_a_store_that_is_dropped_in_a_notebook_closes_on_its_own_loop(s3_location, monkeypatch):
    closed_on, close = queue.SimpleQueue(), ClientCreatorContext.__aexit__

    async def watched_close(self, *exception):
        await close(self, *exception)
        closed_on.put(asyncio.get_running_loop())

    async def cell():
        open_store(s3_location).put("file", b"1")
        while closed_on.empty():  # a worker thread may hold the store a little longer
            gc.collect()
            await asyncio.sleep(0.05)

    gc.collect()
    monkeypatch.setattr(ClientCreatorContext, "__aexit__", watched_close)
    asyncio.run(asyncio.wait_for(cell(), 30))
    assert closed_on.get() is fsspec.asyn.get_loop()


@pytest.mark.slow
def test_a_background_save_finishes_when_the_script_just_ends(s3_location):
    script = (
        "import sys, torch, dist_ckpt\n"
        "dist_ckpt.Checkpointer(sys.argv[1], {'model': torch.nn.Linear(2000, 2000)}, timeout=30).save_async(1)"
    )
    subprocess.run([sys.executable, "-c", script, s3_location], check=True, timeout=200)
    assert committed_steps(s3_location) == [1]
