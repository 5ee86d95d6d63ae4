import argparse
import dataclasses
import enum
import struct
import types
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from dist_ckpt import UnsupportedStateError, UsageError, register_type
from dist_ckpt.state import decode as decoding
from dist_ckpt.state import registry
from dist_ckpt.state.capture import tensor_node
from dist_ckpt.state.encode import Encoder
from dist_ckpt.state.tensors import DTYPE_NAMES
from tests.state.jobs import assert_refused, assert_resumes, look, mlp, restore, save
from tests.support.runs import committed_steps
from tests.support.training import assert_same, bits

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta|prototype|deprecated|invariant).*")


def exact(value):
    """A description that differs if any type, order or bit does."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return kind, value.layout, value.is_sparse and value.is_coalesced(), exact(value.to_dense())
        return kind, value.dtype, value.shape, value.requires_grad, bits(value.resolve_neg())
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, getattr(value, "default_factory", None), [exact(pair) for pair in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), [exact(child) for child in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(exact(child)) for child in value)
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    return kind, exact(vars(value)) if isinstance(value, argparse.Namespace) else repr(value)


def random_bits(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(2 if dtype is torch.bool else 256, (64 * dtype.itemsize,), generator=generator).byte()
    return data.view(dtype)[: torch.Size(shape).numel()].view(shape)


def round_trip(location, value):
    save(location, {"box": {"value": value}})
    restore(location, {"box": (box := {})})
    return box["value"]


DTYPES = st.sampled_from(list(DTYPE_NAMES))
TENSORS = st.builds(random_bits, st.lists(st.integers(0, 4), max_size=3), DTYPES, st.integers(0, 9))
TEXT = st.text(st.characters() | st.sampled_from("$%/#\ud800"), max_size=5)
ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(-(2**200), 2**200), st.floats(), st.complex_numbers()),
    *(TEXT, st.binary(max_size=9), st.fractions(), st.decimals(allow_nan=False), st.dates(), st.datetimes()),
    *(st.timedeltas(), DTYPES, st.builds(range, st.integers(), st.integers())),
    st.sampled_from([torch.device("cpu"), torch.device("meta"), torch.Size([2, 0]), Path("/a b"), np.dtype(">i2")]),
)
KEYS = st.recursive(ATOMS, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2), max_leaves=3)
NUMPY = hnp.arrays(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(), hnp.array_shapes(min_dims=0, min_side=0))


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(KEYS | TEXT, inner, max_size=3)
    return st.one_of(
        *(
            lists,
            lists.map(tuple),
            lists.map(deque),
            lists.map(lambda items: deque(items, 5)),
            st.sets(KEYS, max_size=3),
        ),
        *(dicts, dicts.map(OrderedDict), dicts.map(Counter), dicts.map(lambda items: defaultdict(list, items))),
        inner.map(lambda child: argparse.Namespace(child=child)),
    )


VALUES = st.recursive(ATOMS | TENSORS | NUMPY | NUMPY.map(lambda array: array[()]), containers, max_leaves=8)


@settings(max_examples=300)
@given(VALUES)
def test_values_survive_json(value):
    tensors = []

    def keep(tensor, key):
        tensors.append(tensor)
        return tensor_node(str(len(tensors) - 1), tensor)

    tree = msgspec.json.decode(msgspec.json.encode(Encoder(keep).encode(value, "value")))
    assert exact(decoding.decode(tree, "value", lambda node: tensors[int(node["key"])])) == exact(value)


@settings(max_examples=40)
@given(st.lists(VALUES, max_size=4), st.lists(VALUES, max_size=4))
def test_values_replace_whatever_was_there(tmp_path_factory, saved, live):
    run = tmp_path_factory.mktemp("values")
    expected = exact(saved)
    save(run, {"values": saved})
    live = list(live)
    restore(run, {"values": live})
    assert exact(live) == exact(saved) == expected


def test_every_dtype_in_every_form(run):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert {str(dtype) for dtype in dtypes - DTYPE_NAMES.keys()} <= {
        f"torch.{name}" for name in ("qint8", "qint32", "quint8", "quint4x2", "quint2x4")
    }
    forms = [(), (0, 3), (3, 5)]
    value = {dtype: [random_bits(shape, dtype) for shape in forms] for dtype in DTYPE_NAMES}
    for tensors in value.values():
        tensors += [tensors[2].T, tensors[2][1:, ::2], tensors[2][0].expand(2, 5)]
    assert exact(round_trip(run, value)) == exact(value)


def test_rarer_values(run):
    dense = torch.randn(4, 6).relu()
    value = {
        "sparse": [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))],
        "uncoalesced": torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (3,)),
        "empty sparse": torch.zeros(3, 2).to_sparse(),
        "lazy views": [torch.randn(3, dtype=torch.cfloat).conj(), torch.randn(3, dtype=torch.cfloat).conj().imag],
        "learned": [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2), False)],
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "large": [bytes(range(256)) * 99, bytearray(99_999), np.random.rand(99, 99).T, 7**4000],
        "numpy": [np.zeros(2, [("a", "f4", 2), ("b", "S3")]), np.str_(""), np.zeros(2, "V0"), np.float64(1)],
        "looks tagged": {"$": "tensor", "key": "box"},
        "keys": {1: torch.ones(1), "1": torch.ones(2), "%#1": torch.ones(3), "": torch.ones(4), 1.5: {}},
    }
    assert exact(round_trip(run, value)) == exact(value)


def test_tensors_that_were_one_stay_one(run):
    def build():
        model, tensor = mlp(), torch.rand(3)
        return {"model": model, "views": {"weights": model.state_dict(), "twice": [tensor, tensor]}}

    save(run, saved := build())
    restore(run, state := {**build(), "views": {}})
    first, second = state["views"]["twice"]
    view = state["views"]["weights"]["0.bias"]
    assert first is second
    assert (view.data_ptr(), view.requires_grad) == (state["model"][0].bias.data_ptr(), False)
    assert_same(look(state), look(saved))


def test_a_copy_that_began_as_a_view_of_the_model_does_not_overwrite_it(run):
    save(run, saved := {"model": mlp(), "best": mlp().state_dict()})
    restore(run, state := {"model": (model := mlp()), "best": model.state_dict()})
    assert_same(look(state), look(saved))


def test_an_accelerator_is_this_ranks_and_not_the_saved_index(monkeypatch):
    tree = Encoder(None).encode([torch.device("cuda", 5), torch.device("cuda"), torch.device("cpu")], "devices")
    monkeypatch.setattr(decoding, "accelerator", lambda: torch.device("cuda", 2))
    assert list(map(str, decoding.decode(tree, "devices", None))) == ["cuda:2", "cuda", "cpu"]


@dataclasses.dataclass
class Progress:
    losses: list
    generator: torch.Generator
    tokens: int = 0


def test_containers_are_restored_in_place(run):
    def build():
        losses, counts, window, array, total = [], Counter(), deque(maxlen=2), np.zeros(2), torch.zeros(())
        stats = {1: 0, "inner": {"counts": counts, "window": window, "array": array, "total": total}}
        progress, seen, folder = Progress(losses, torch.Generator().manual_seed(3)), set(), {"model": mlp()}
        names = types.SimpleNamespace()

        def step(number):
            losses.append(torch.rand((), generator=progress.generator).item())
            progress.tokens += 5
            stats[1] += 5
            stats[f"new {number}"] = folder["best"] = names.last = number
            counts[number % 2] += 1
            window.append(number)
            seen.add(number)
            array[:] += number
            total.add_(number)
            return look([losses, progress.tokens, counts, window, array, total, vars(names)])

        return {"stats": stats, "progress": progress, "seen": seen, "folder": folder, "names": names}, step

    assert_resumes(run, build, [3], final=lambda state: look({**state, "progress": None}))


class Phase(enum.Enum):
    WARM = "warm"


class Point(typing.NamedTuple):
    x: int
    y: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    phase: Phase
    point: Point


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "BY_TYPE", {})
    monkeypatch.setattr(registry, "BY_NAME", {})


@pytest.mark.usefixtures("own_registry")
def test_registered_types(run):
    for cls in (Phase, Point, Record):
        register_type(cls)
    register_type(slice, encode=lambda one: (one.start, one.stop), decode=lambda ends: slice(*ends))
    value = [Record(Phase.WARM, Point(1, torch.ones(1))), slice(1, 2)]
    assert exact(round_trip(run, value)) == exact(value)
    with pytest.raises(UsageError, match="is taken"):
        register_type(Progress, name="Record")
    with pytest.raises(UsageError, match="Give both"):
        register_type(object)
    del registry.BY_NAME["Phase"]
    assert_refused(run, {"box": {"value": 1}}, "holds a Phase. Declare that type")


def nested(depth):
    return [nested(depth - 1)] if depth else []


def cycle():
    value = {"self": []}
    value["self"].append(value)
    return value


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: [1, {"f": print}], "box/value/1/f is a builtins.builtin_function_or_method.*register_type"),
        (lambda: Phase.WARM, "box/value is a .*Phase"),
        (lambda: Point(1, 2), "box/value is a .*Point"),
        (cycle, "box/value/self/0 contains itself"),
        (lambda: nested(70), "box/value/0/0.* is nested more than 64"),
        (lambda: defaultdict(lambda: 1), "box/value is a defaultdict whose factory is code"),
        (lambda: np.array([None]), "box/value is a NumPy value that holds Python objects"),
        (lambda: {torch.ones(1): 1}, "box/value has tensors as keys"),
        (lambda: torch.ones(1).as_subclass(Marked), "box/value is a Marked"),
        (lambda: torch.ones(1, device="meta"), "box/value is on the meta device"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "box/value is a nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(1), 1.0, 0, torch.qint8), "box/value is a nested, quantized"),
    ],
)
def test_what_could_not_be_restored_is_refused_with_its_path(run, make, match):
    with pytest.raises(UnsupportedStateError, match=match):
        save(run, {"box": {"value": make()}})
    assert committed_steps(run) == []


def test_the_deepest_value_that_saves_also_restores(run):
    value = torch.ones(1)
    for _ in range(63):
        value = {1: value}
    assert exact(round_trip(run, value)) == exact(value)


@pytest.mark.parametrize("value", [5, "text", (1, 2), None, mlp])
def test_a_value_that_cannot_change_in_place_is_refused(run, value):
    with pytest.raises(UnsupportedStateError, match=r"step is a .* cannot be restored in place"):
        save(run, {"step": value})


@pytest.mark.parametrize(("saved", "live"), [([1], {}), (np.ones(2), np.ones(3)), ({}, torch.ones(1))])
def test_another_kind_of_container_is_refused(run, saved, live):
    save(run, {"box": saved})
    assert_refused(run, {"box": live}, "cannot be restored in place")
