"""Files with sound checksums and unsound contents get a specific error, and change nothing."""

import copy
import json
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from dist_ckpt import CheckpointError, CorruptCheckpointError, ElasticDataLoader, FormatVersionError, StepMismatchError
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, checksum, seal
from dist_ckpt.format.manifest import parse_manifest
from dist_ckpt.format.receipt import parse_receipt
from tests.state.jobs import assert_refused, learn, mlp, restore, save
from tests.support.commands import dist_ckpt
from tests.support.runs import folder_of, read_file, save_steps, tiny_state

MANIFEST, RECEIPT = "manifest.json", "rank-00000.json"


def documents(folder):
    found = [json.loads(read_file(folder, name)) for name in (MANIFEST, RECEIPT)]
    return [{name: part for name, part in one.items() if name not in ("version", "checksum")} for one in found]


def reseal(folder, manifest, receipt):
    folder.put(RECEIPT, seal(receipt))
    folder.put(MANIFEST, seal({**manifest, "receipts": [checksum(seal(receipt))]}))


def put(tree, path, value):
    for name in path[:-1]:
        tree = tree[name]
    tree[path[-1]] = value


def nested(depth):
    return [nested(depth - 1)] if depth else []


LAYOUT, FILE = (0, "contents", "layouts", 0), (1, "files", 0)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((*FILE, "name"), "../rank-00000-000.safetensors", "not one of its own files"),
        ((*FILE, "name"), "/etc/hostname", "not one of its own files"),
        ((*FILE, "size"), 2**50, "size"),
        ((*FILE, "pieces", 0, 2), 16, "missing or overlapping pieces"),
        ((*FILE, "pieces", 0, 5), "", "do not cover"),
        ((1, "files"), [], "missing or overlapping pieces"),
        ((1, "rank"), 1, "not one of its own files"),
        ((*LAYOUT, "shape"), [2**40, 2**40], "absurd shape"),
        ((*LAYOUT, "shape"), [1] * 65, "past the limit of 64"),
        (LAYOUT, {"shape": [2**40], "cuts": [[[2**40, 1]]], "owners": [[0, 0, 1]]}, "absurd size"),
        (LAYOUT, {"shape": [2**40], "cuts": [[[1, 2**40]]], "owners": [[0, 0, 2**40]]}, "absurd run"),
        ((*LAYOUT, "cuts", 0), [[3, 2]], "overlapping chunks"),
        ((*LAYOUT, "cuts", 0), [[2, 2]], "missing chunks"),
        ((*LAYOUT, "owners"), [[3, 0, 1]], "outside the world"),
        ((0, "summary", "world_size"), 2**40, "world_size"),
        ((0, "contents", "tensors", "weights", 0), "object", "unknown dtype"),
        ((0, "contents", "values", "weights"), nested(400), "nested too deeply"),
        ((0, "contents", "values", "weights"), {"$": "tensor", "key": "other"}, "missing tensor 'other'"),
        ((0, "contents", "values", "weights"), {"$": "pickle", "data": ""}, "unknown tag 'pickle'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_manifest_or_receipt(run, path, value, message):
    save_steps(run, [1])
    both = documents(folder_of(run, 1))
    put(both, path, value)
    reseal(folder_of(run, 1), *both)
    assert_refused(run, tiny_state(), message, CorruptCheckpointError)


def test_a_receipt_of_another_step(run):
    save_steps(run, [1, 2])
    manifest, receipt = documents(folder_of(run, 2))
    reseal(folder_of(run, 2), manifest, {**receipt, "step": 1})
    assert_refused(run, tiny_state(), "is of step 1, but its manifest is of step 2", StepMismatchError)


def test_a_newer_format_is_neither_skipped_nor_deleted(run):
    save_steps(run, [1, 2])
    folder_of(run, 2).put(MANIFEST, b'{"version": 2, "anything": "else"}')
    assert_refused(run, tiny_state(), "format version 2.*Upgrade", FormatVersionError)
    save_steps(run, [3, 4], resume=1, keep_last=1)
    assert MANIFEST in folder_of(run, 2).names()


def test_a_huge_or_bottomless_manifest(run):
    save_steps(run, [1])
    folder = folder_of(run, 1)
    rest = b'"summary":' + b"[" * 10**6
    folder.put(MANIFEST, b'{"version":1,"checksum":"%s",%s' % (checksum(rest).encode(), rest))
    assert_refused(run, tiny_state(), "malformed|too deeply", CorruptCheckpointError)
    with open(folder.url_of(MANIFEST), "wb") as file:
        file.truncate(MAX_DOCUMENT_BYTES + 1)
    assert_refused(run, tiny_state(), "past the limit", CorruptCheckpointError)


def test_every_byte_of_every_file_is_checked(run):
    save_steps(run, [1])
    folder = folder_of(run, 1)
    for name in folder.names():
        sound = read_file(folder, name)
        for position in {*range(45), *range(0, len(sound), len(sound) // 20), *range(-8, 0)}:
            data = bytearray(sound)
            data[position] ^= 1
            with open(folder.url_of(name), "wb") as file:
                file.write(data)
            with pytest.raises(CorruptCheckpointError):
                restore(run, tiny_state())
        folder.put(name, sound)


def test_shard_files_are_safetensors_with_aligned_data(run):
    tensors = {"half": torch.randn(3, 5).bfloat16(), "wide": torch.arange(7), "odd": torch.ones(2, dtype=torch.cdouble)}
    save(run, tensors)
    path = folder_of(run, 1).url_of("rank-00000-000.safetensors")
    with safe_open(path, "pt") as file, open(path, "rb") as raw:
        assert (8 + struct.unpack("<Q", raw.read(8))[0]) % 4096 == 0
        assert torch.equal(file.get_tensor("half@0,0"), tensors["half"])
        assert torch.equal(file.get_tensor("wide@0"), tensors["wide"])
        assert torch.equal(file.get_tensor("odd@0"), tensors["odd"].view(torch.uint8))


def full_state():
    model = mlp(1)
    optimizer = torch.optim.Adam(model.parameters())
    learn(model, optimizer)
    values = {"set": {1}, 2: (b"x", 1j, float("inf")), "sparse": torch.eye(2).to_sparse(), "big": 2**70}
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return {"model": model, "optimizer": optimizer, "lr": scheduler, "v": values, "data": ElasticDataLoader("abcd", 2)}


def paths(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree[:6]) if isinstance(tree, list) else ()
    return [found for name, child in children for found in [(*path, name), *paths(child, (*path, name))]]


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 2, 16, 2**31, 2**62, 0.5])
    | st.sampled_from(["", "$", "tensor", "tuple", "dict", "int8", "model/0.bias", "module", "../x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["$", "key", "items"]), inner),
    max_leaves=4,
)


def test_any_part_replaced_by_junk_loads_or_gives_one_of_our_errors(run, tmp_path):
    save(run, full_state(), config={"lr": 1})
    folder = folder_of(run, 1)
    sound = documents(folder)

    @settings(max_examples=120)
    @given(path=st.sampled_from([path for path in paths(sound) if len(path) > 1]), junk=JUNK)
    def check(path, junk):
        both = copy.deepcopy(sound)
        put(both, path, junk)
        reseal(folder, *both)
        try:
            restore(run, full_state())
        except CheckpointError as error:
            assert type(error) is not CheckpointError, error  # the base class stands for an unforeseen exception
        for words in (["inspect"], ["verify", "--finite"], ["diff", run], ["export", tmp_path / "out", "--overwrite"]):
            assert "Traceback" not in dist_ckpt(words[0], run, *words[1:]).err

    check()


@given(data=st.binary(max_size=200) | JUNK.map(lambda junk: seal({"summary": junk, "files": junk})))
def test_the_parsers_refuse_arbitrary_bytes(data):
    for parse in (parse_manifest, parse_receipt):
        with pytest.raises((CorruptCheckpointError, FormatVersionError)):
            parse(data, "a file")


def test_a_metric_named_like_a_part_of_the_manifest(run):
    save_steps(run, [1], metrics={1: {"loss": 1, "contents": 2}})
    assert restore(run, tiny_state()).metrics == {"loss": 1, "contents": 2}
