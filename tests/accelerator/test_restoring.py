"""Restores to a device: where their data waits, what they pin, and what they leave behind."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from dist_ckpt import Checkpointer, CheckpointError
from dist_ckpt.integrations.dcp import StorageReader, StorageWriter
from dist_ckpt.state import uploads
from dist_ckpt.storage import mounts
from dist_ckpt.transfer import host, snapshot
from tests.gpu.resume import assert_equal

from .jobs import on_device, simulated
from .machine import machine
from .streams import copies_in_flight
from .test_saving import MIB, mixed_state


def as_network_mount():
    mounts._OWN_DISKS = set()


def damage(folder):
    with open(next(Path(folder).glob("*.safetensors")), "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"damaged!")


def refuse(size):
    raise OSError("Cannot allocate memory")


def saved_and_blank(run, tensors):
    with Checkpointer(run, {"tensors": tensors}) as ckpt:
        ckpt.save(1)
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def on_device_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values() if not tensor.is_cpu)


@pytest.mark.parametrize(
    ("situation", "passes", "waits_on_device"),
    [
        ("local disk", 1, False),  # the second pass comes from the page cache, and is not counted
        ("low_memory=True", 2, False),
        ("low_memory=False", 1, False),
        ("room everywhere", 1, True),
        ("full device", 1, False),
        ("device that only seems to have room", 1, False),
        ("full device, full host", 2, False),
        ("full device, failing allocation", 2, False),
        ("full host", 1, True),
    ],
)
def test_verified_data_waits_where_there_is_room(run, situation, passes, waits_on_device):
    def job(device):
        tensors, events = mixed_state(device), []
        del tensors["host"], tensors["transposed"]
        blank, size = saved_and_blank(run, tensors), on_device_bytes(tensors)
        addresses = [tensor.data_ptr() for tensor in blank.values()]
        if situation != "local disk":
            as_network_mount()
        if "full device" in situation or "seems" in situation:
            machine.capacity = machine.device_bytes + size // 2
        if "seems" in situation:
            torch.accelerator.get_memory_info = lambda device: (2**40, 2**40)
        if "full host" in situation:
            host.spare_host_bytes = lambda: size
        if "failing allocation" in situation:
            snapshot.allocate = refuse
        low_memory = {"low_memory=True": True, "low_memory=False": False}.get(situation)
        gc.disable()
        before = machine.device_bytes
        machine.start_counting()
        with Checkpointer(run, {"tensors": blank}, on_event=events.append) as ckpt:
            ckpt.restore(low_memory=low_memory)
            assert (machine.device_bytes, copies_in_flight()) == (before, 0)
        assert round(events[-1].bytes / size) == passes
        assert (machine.device_peak - before >= size) == waits_on_device
        assert "full host" in situation or machine.counts["pageable to device"] == 0
        assert [tensor.data_ptr() for tensor in blank.values()] == addresses
        machine.capacity = 2**32
        assert_equal(blank, tensors)

    on_device(job)


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_restore_reuses_a_few_pinned_buffers_and_seldom_waits(run, low_memory):
    def job(device):
        uploads._BUFFER_BYTES = MIB
        tensors = {**mixed_state(device), **{f"small {n}": torch.randn(n, device=device) for n in range(100)}}
        blank, size = saved_and_blank(run, tensors), on_device_bytes(tensors)
        machine.start_counting()
        with Checkpointer(run, {"tensors": blank}) as ckpt:
            ckpt.restore(low_memory=low_memory)
        assert (machine.counts["pinned to device"], machine.counts["pageable to device"]) == (size, 0)
        assert machine.pinned_peak <= 4 * MIB
        assert machine.counts["waits"] <= 2 * size // MIB
        assert_equal(blank, tensors)

    on_device(job)


@simulated
def test_a_rollback_pins_nothing_beyond_what_the_saves_have(run, device):
    with Checkpointer(run, {"weight": torch.randn(2 * MIB, device=device)}) as ckpt:
        ckpt.save_async(1)
        pinned = machine.pinned_bytes
        ckpt.restore()
        ckpt.save_async(2)
    assert machine.pinned_peak == pinned


@simulated
def test_a_restore_goes_on_when_nothing_can_be_pinned(run, device):
    blank = saved_and_blank(run, tensors := mixed_state(device))
    machine.pinnable = 0
    with Checkpointer(run, {"tensors": blank}) as ckpt:
        ckpt.restore()
    machine.pinnable = 2**32
    assert_equal(blank, tensors)


@pytest.mark.parametrize("is_local", [False, True])
def test_a_cast_is_the_same_as_on_the_host(run, is_local):
    def job(device):
        uploads._BUFFER_BYTES = MIB  # a block grows beyond it
        narrow, wide = (nn.Linear(900, 1001).to(device, dtype) for dtype in (torch.bfloat16, torch.float64))
        with Checkpointer(run, {"model": narrow}) as ckpt:
            ckpt.save(1)
        if not is_local:
            as_network_mount()
        with Checkpointer(run, {"model": wide}) as ckpt:
            ckpt.restore(allow_cast=True)
        assert_equal(wide.weight, narrow.weight.double())

    on_device(job)


@simulated
def test_stock_dcp_loads_through_pinned_buffers(run, device):
    saved, loaded = ({"weight": torch.randn(100, device=device)} for _ in range(2))
    dcp.save(saved, storage_writer=StorageWriter(run))
    dcp.load(loaded, storage_reader=StorageReader(run))
    assert (machine.counts["pinned to device"], machine.counts["pageable to device"]) == (400, 0)
    assert_equal(loaded, saved)


def adam_job(device, **options):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


def backward(state, device):
    state["model"](torch.randn(2, 64, device=device)).square().sum().backward()


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_failed_attempt_is_freed_before_the_next(run, is_local, is_by_hand):
    def job(device):
        saved = adam_job(device)
        with Checkpointer(run, saved) as ckpt:
            backward(saved, device)
            saved["optimizer"].step()
            ckpt.save(1)
            for step in (2, 3):
                damage(ckpt.save(step))
        if not is_local:
            as_network_mount()
        fresh = adam_job(device)
        size = sum(one.nbytes for one in fresh["model"].parameters())
        gc.collect()
        gc.disable()
        before = machine.device_bytes
        machine.start_counting()
        with Checkpointer(run, fresh) as ckpt:
            if is_by_hand:
                with pytest.raises(CheckpointError) as held:
                    ckpt.restore(3)
                assert machine.device_bytes == before, held
            assert ckpt.restore().step == 1
        assert machine.device_peak == before + (2 if is_local else 3) * size
        assert (machine.device_bytes, copies_in_flight()) == (before + 2 * size, 0)

    on_device(job)


@pytest.mark.parametrize("is_local", [False, True])
def test_damage_reaches_no_tensor_on_a_device(run, is_local):
    def job(device):
        blank = saved_and_blank(run, mixed_state(device))
        damage(next(Path(run).glob("step-*")))
        if not is_local:
            as_network_mount()
        with Checkpointer(run, {"tensors": blank}) as ckpt, pytest.raises(CheckpointError, match="checksums"):
            ckpt.restore(1)
        assert copies_in_flight() == 0
        assert not any(tensor.cpu().any() for tensor in blank.values())

    on_device(job)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_rollback_keeps_the_addresses_that_a_captured_graph_has(run, capturable):
    def job(device):
        state = adam_job(device, capturable=capturable, fused=True, lr=torch.tensor(0.01, device=device))
        optimizer, weight = state["optimizer"], state["model"][0].weight

        def addresses():
            tensors = [weight, optimizer.param_groups[0]["lr"], *optimizer.state[weight].values()]
            return [one.data_ptr() for one in (*tensors, *[weight.grad] * capturable)]

        backward(state, device)
        optimizer.step()
        before = addresses()
        with Checkpointer(run, state) as ckpt:
            ckpt.save(1)
            ckpt.restore()
        assert addresses() == before
        assert not weight.grad.any() if capturable else weight.grad is None

    on_device(job)


@pytest.mark.parametrize("was_fused", [False, True])
def test_a_step_after_a_restore_does_not_wait_for_the_device(run, was_fused):
    """An unfused optimizer would read each counter that had been put on the device, twice in every step."""

    def job(device):
        saved, fresh = adam_job(device, fused=was_fused), adam_job(device, fused=not was_fused)
        backward(saved, device)
        saved["optimizer"].step()
        for state in (saved, fresh):
            with Checkpointer(run, state) as ckpt:
                ckpt.save(1) if state is saved else ckpt.restore()
        backward(fresh, device)
        machine.start_counting()
        fresh["optimizer"].step()
        assert machine.counts["waits"] == 0

    on_device(job)


def test_replicas_pass_their_tensors_on_through_pinned_buffers(run):
    def job(device):
        torch.manual_seed(0)
        tensors, events = mixed_state(device), []
        blank = saved_and_blank(run, tensors)
        as_network_mount()
        with Checkpointer(run, {"tensors": blank}, on_event=events.append) as ckpt:
            machine.start_counting()
            ckpt.restore()
        counts = dict(machine.counts)
        assert_equal(blank, tensors)
        return events[-1].bytes / sum(tensor.nbytes for tensor in tensors.values()), counts

    shares, counts = zip(*on_device(job, ranks=3), strict=True)
    assert sum(shares) < 1.1
    assert not [name for one in counts for name, count in one.items() if "pageable" in name and count]
