"""Saves from a device: what they pin, how often they wait, and what they do when memory is short."""

import copy
import os
import signal
import threading
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from dist_ckpt import Checkpointer, CheckpointError, ElasticDataLoader, Preempted
from dist_ckpt.dcp import writer
from dist_ckpt.integrations.dcp import StorageWriter
from dist_ckpt.state import copying
from dist_ckpt.transfer import host, snapshot
from tests.gpu.resume import assert_equal

from .jobs import on_device, simulated
from .machine import machine
from .streams import copies_in_flight

MIB = 2**20


def mixed_state(device, rows=1500):
    """Several MiB in odd sizes, so that tensors lie across buffers."""
    return {
        "large": torch.randn(rows, 1001, device=device),
        "transposed": torch.randn(701, 999, device=device).T,
        "flags": torch.randn(77, device=device) > 0,
        "complex": torch.randn(5, dtype=torch.complex128, device=device),
        "scalar": torch.tensor(3, dtype=torch.int16, device=device),
        "host": torch.randn(301, 7),
    }


def assert_stored(run, tensors, step):
    blank = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    with Checkpointer(run, {"tensors": blank}) as ckpt:
        assert ckpt.restore().step == step
    assert_equal(blank, tensors)


def save_and_scribble(ckpt, how, step, tensors):
    """Returns what must have been saved."""
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    getattr(ckpt, how)(step)
    for tensor in tensors.values():
        tensor.zero_()
    ckpt.wait()
    return expected


@simulated
def test_every_kind_of_save_goes_through_the_same_pinned_buffers(run, device):
    tensors = mixed_state(device)
    size = sum(tensor.nbytes for tensor in tensors.values() if not tensor.is_cpu)
    machine.start_counting()
    with pytest.raises(Preempted), Checkpointer(run, {"tensors": tensors}, every_steps=100) as ckpt:
        ckpt.save_async(1)
        assert size <= machine.pinned_peak <= 1.1 * size
        ckpt.save(2)
        pinned = machine.pinned_bytes
        ckpt.save_async(3)
        signal.raise_signal(signal.SIGTERM)
        for step in range(4, 9):
            ckpt.maybe_save(step)
    assert (machine.counts["pinned to host"], machine.counts["pageable to host"]) == (4 * size, 0)
    assert machine.pinned_peak == pinned
    assert machine.pinned_bytes == 0
    assert_stored(run, tensors, step)


@simulated
def test_a_tensor_may_lie_across_buffers_and_files(run, device):
    snapshot.BUFFER_BYTES = 4 * MIB
    tensors = mixed_state(device, rows=17_000)
    with Checkpointer(run, {"tensors": tensors}) as ckpt:
        expected = save_and_scribble(ckpt, "save_async", 1, tensors)
    assert_stored(run, expected, 1)


@simulated
def test_stock_dcp_saves_through_pinned_buffers(run, device):
    dcp.save({"weight": torch.randn(100, device=device)}, storage_writer=StorageWriter(run))
    assert (machine.counts["pinned to host"], machine.counts["pageable to host"]) == (400, 0)


@simulated
def test_only_the_tensors_of_a_device_are_pinned(run, device):
    with Checkpointer(run, {"tensors": {"host": torch.zeros(MIB), "device": torch.zeros(1, device=device)}}) as ckpt:
        ckpt.save_async(1)
        ckpt.save(2)
    assert 0 < machine.pinned_peak <= 64 * 1024


@pytest.mark.parametrize("how", ["save", "save_async"])
@pytest.mark.parametrize("shortage", ["pinning", "some pinning", "host memory", "allocation", "device memory"])
def test_a_save_commits_when_memory_is_short(run, how, shortage):
    def refuse(size):
        raise OSError("Cannot allocate memory")

    def job(device):
        tensors, allocate = mixed_state(device), snapshot.allocate
        with Checkpointer(run, {"tensors": tensors}) as ckpt:
            expected = {name: tensor.clone() for name, tensor in tensors.items()}
            if "pinning" in shortage:
                machine.pinnable = 0 if shortage == "pinning" else 4 * MIB
            elif shortage == "host memory":
                host.spare_host_bytes = lambda: MIB
            elif shortage == "allocation":
                snapshot.allocate = refuse
            else:
                machine.capacity = machine.device_bytes + 100_000
            getattr(ckpt, how)(1)
            for tensor in tensors.values():
                tensor.zero_()
        assert shortage != "host memory" or machine.pinned_peak <= MIB / 2
        machine.capacity, snapshot.allocate = 2**32, allocate
        assert_stored(run, expected, 1)

    on_device(job)


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1(x16)"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x16),8"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, 6),
        ({}, 1),
    ],
)
def test_the_budget_is_shared_among_the_ranks_of_a_host(environment, ranks, monkeypatch):
    monkeypatch.setattr(host, "_cgroup_folders", list)
    monkeypatch.setattr(host, "_table", lambda path: {"MemAvailable:": 48 * 1024})
    with mock.patch.dict(os.environ, environment, clear=True):
        assert host.host_budget() == 24 * MIB / ranks


@simulated
def test_buffers_that_are_not_persistent_share_one_wait(run, device):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
    for layer in model:
        layer.register_buffer("frequencies", torch.arange(4.0), persistent=False)
    model.to(device)
    machine.start_counting()
    with Checkpointer(run, {"model": model}) as ckpt:
        ckpt.save(1)
    assert machine.counts["waits"] <= 4
    rebuilt = copy.deepcopy(model)
    rebuilt[7].frequencies += 1
    with Checkpointer(run, {"model": rebuilt}) as ckpt, pytest.warns(match="buffers model/7.frequencies are"):
        ckpt.restore()


def test_only_the_rank_that_is_short_of_memory_waits_for_its_write(run):
    def job(device):
        tensors, staged = {f"of {dist.get_rank()}": torch.randn(1000, device=device)}, []
        if dist.get_rank() == 1:
            host.spare_host_bytes = lambda: 0
        with Checkpointer(run, tensors, on_event=lambda event: staged.append(event.kind == "staged")) as ckpt:
            expected = save_and_scribble(ckpt, "save_async", 1, tensors)
            ckpt.restore()
        assert_equal(tensors, expected)
        return any(staged)

    assert on_device(job, ranks=3) == [True, False, True]


@simulated
def test_an_interrupted_save_from_the_live_state_is_not_committed(run, device):
    host.spare_host_bytes = lambda: 0
    weight, has_changed, write = torch.ones(10), threading.Event(), writer.write_shard

    def interrupt(*arguments):
        raise TimeoutError

    def write_late(*arguments):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        has_changed.wait()
        return write(*arguments)

    with Checkpointer(run, {"weight": weight}) as ckpt:
        ckpt.save(1)
        signal.signal(signal.SIGALRM, interrupt)
        writer.write_shard = write_late
        with pytest.raises(TimeoutError):
            ckpt.save_async(2)
        weight += 1
        has_changed.set()
        with pytest.raises(CheckpointError, match="interrupted"):
            ckpt.wait()
        assert ckpt.restore().step == 1


@pytest.mark.parametrize("how", ["save", "save_async"])
def test_no_buffer_is_dropped_with_a_copy_in_flight(run, how):
    def fail(*arguments, **options):
        raise RuntimeError("an illegal memory access")

    def job(device):
        copying.copy_out = fail
        tensors = {"first": torch.ones(9, device=device), "second": torch.ones(3, 3, device=device).T}
        with pytest.raises(CheckpointError, match="illegal"), Checkpointer(run, {"tensors": tensors}) as ckpt:
            getattr(ckpt, how)(1)
        assert machine.counts["pinned to host"] > 0
        assert copies_in_flight() == 0

    on_device(job)


def test_the_waits_of_a_save_do_not_grow_with_its_tensors(run):
    def job(device):
        layers = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(10))
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
        with Checkpointer(run, {"model": model}, every_steps=100) as ckpt:
            for step, save in enumerate((ckpt.save_async, ckpt.save_async, ckpt.save)):
                machine.start_counting()
                save(step)
                ckpt.wait()
                assert machine.counts["waits"] <= 3
                assert machine.counts["pageable to host"] == 0
            loss = torch.ones((), device=device)
            machine.start_counting()
            ckpt.maybe_save(3, metrics={"loss": loss})
            assert machine.counts["waits"] == 0

    on_device(job, ranks=2)


@pytest.mark.parametrize("is_first_save", [True, False])
def test_replicas_that_differ_on_the_device_are_refused(run, is_first_save):
    def job(device):
        torch.manual_seed(0)
        model = nn.Linear(64, 64).to(device)
        with Checkpointer(run, {"model": model}) as ckpt:
            if not is_first_save:
                ckpt.save(1)
            with torch.no_grad():
                model.weight[0 if is_first_save else 32, 0] += dist.get_rank()
            with pytest.raises(CheckpointError, match="weight should be the same"):
                ckpt.save(2)

    on_device(job, ranks=2)


@simulated
def test_saving_and_loading_batches_write_to_no_generator(run, device):
    """Any write makes cuDNN reseed the dropout of RNNs."""
    with Checkpointer(run, {"model": nn.Linear(4, 3).to(device)}) as ckpt:
        ckpt.save(1)
        ckpt.save_async(2)
        ckpt.restore(rng=False)
    list(ElasticDataLoader(torch.zeros(8, 2), 4))
    assert machine.counts["generator writes"] == 0


@simulated
def test_draws_during_a_save_are_undone(run, device):
    noisy = SimpleNamespace(state_dict=lambda: {"noise": torch.rand(1, device=device)}, load_state_dict=print)
    before = torch.sim.get_rng_state()
    with Checkpointer(run, {"noisy": noisy}) as ckpt:
        ckpt.save(1)
    assert torch.equal(torch.sim.get_rng_state(), before)


@simulated
def test_a_warning_that_is_shown_once_is_not_shown_again_after_a_save(run, device):
    with warnings.catch_warnings(record=True) as shown, Checkpointer(run, {"x": torch.ones(1, device=device)}) as ckpt:
        warnings.simplefilter("default")
        ckpt.save(0)
        for step in range(1, 4):
            warnings.warn("The script's own.", stacklevel=1)
            ckpt.save(step)
            ckpt.save_async(step)
            ckpt.restore()
    assert len(shown) == 1


@simulated
def test_buffers_made_in_inference_mode_serve_later_saves(run, device):
    tensors = {**mixed_state(device, rows=3), "strided on the host": torch.randn(3, 4).T}
    with Checkpointer(run, {"tensors": tensors}) as ckpt:
        with torch.inference_mode():
            ckpt.save_async(1)
        ckpt.save_async(2)
        ckpt.save(3)
    assert_stored(run, tensors, 3)
