"""What the ranks send each other, how many connections that takes, and what happens when one cannot be made."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer, CheckpointError, CorruptCheckpointError, RankLostError, StepMismatchError
from dist_ckpt.protocol.group import RelayConnectError, RelayError, Tally
from dist_ckpt.transfer.gloo import GlooGroup
from dist_ckpt.transfer.rank_tree import family
from tests.support.ranks import RankGroup, run_ranks
from tests.support.runs import committed_steps, tiny_state
from tests.support.s3 import reserved_port
from tests.support.wire import Wire, descriptors
from tests.test_failures import caught

SOON = 50  # seconds; far less than the timeout of 600 that a hang would wait out
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and TCP_INFO")


@pytest.mark.parametrize(("size", "depth"), [(2, 1), (5, 1), (6, 2), (21, 2), (100, 4), (1024, 5)])
def test_the_tree_is_shallow_and_lists_the_ranks_in_order(size, depth):
    def walk(rank, parent, level):
        above, children = family(rank, size)
        assert above == parent and len(children) <= 4
        return [(rank, level), *(one for child in children for one in walk(child, [rank], level + 1))]

    ranks, levels = zip(*walk(0, [], 0), strict=True)
    assert ranks == tuple(range(size)) and max(levels) == depth


def test_the_votes_of_ranks_in_step_are_as_small_as_one():
    assert Tally.join([Tally.of("save", 7, rank % 3) for rank in range(1024)]) == ([("save", 7, 1024)], 3)


@on_linux
def test_sixteen_ranks_need_few_messages_and_descriptors_even_when_one_dies(run):
    def job(rank):
        wire, state, environment = Wire(), tiny_state(1), dict(os.environ)
        # A rank has at most five neighbours however large the job is, so this limit is enough at any size.
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + 70,) * 2)
        with Checkpointer(run, state) as ckpt:
            ckpt.save(1)
            assert wire.cost(lambda: (ckpt.maybe_save(2), ckpt._group.settle()))[0] <= 15
            assert wire.cost(ckpt.restore)[0] <= 300
            assert sum(target.startswith("socket:") for target in wire.opened().values()) <= 20
            mismatch = caught(ckpt.save, 3 + (rank in (6, 7, 15)))
            dist.barrier()
            if rank == 9:
                os._exit(1)
            lost = caught(ckpt.save, 5)
        assert dict(os.environ) == environment
        return mismatch, lost

    results = run_ranks(16, job, may_die=True, timeout=2 * SOON)
    ((mismatch, text),) = {result[0] for result in results[:9] + results[10:]}
    assert mismatch is StepMismatchError and "step 4 on ranks 6, 7, 15." in text
    for _, (kind, message) in results[:9] + results[10:]:
        assert kind is RankLostError and "9" in message and "died" in message
    assert committed_steps(run) == [1]


@on_linux
def test_rank_zeros_values_do_not_travel_and_closing_frees_every_descriptor(run):
    def job(rank):
        wire = Wire()
        with Checkpointer(run, {"history": {"losses": [step / 7 for step in range(20_000)]}}) as ckpt:
            sent = wire.cost(ckpt.save, 1)[1]
            ckpt._group.gather(lambda: threading.Lock() if rank == 0 else None)  # which cannot be pickled
        return sent, wire.opened()

    for sent, left in run_ranks(3, job):
        assert sent < 20_000 and not left


def test_a_vote_is_passed_on_while_the_ranks_in_between_train():
    def job(rank):
        with contextlib.closing(GlooGroup(600)) as group:
            vote = group.vote("maybe_save", 1, 1 << rank)
            flags = vote.count() if rank == 5 else None
            dist.barrier()
            return flags or vote.count()

    assert family(5, 6)[0] == [4]
    assert run_ranks(6, job, timeout=SOON) == [63] * 6


def test_a_failure_reaches_a_rank_that_is_waiting_for_a_silent_one():
    """Rank 0 waits for rank 1 long after rank 2 has given up, and must still be counted as present."""

    def job(rank):
        group = GlooGroup(600 if rank == 0 else 3)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        return caught(group.gather, int)

    with RankGroup(3, job) as ranks:
        for kind, message in ranks.results(SOON, ignore=[1])[::2]:
            assert kind is RankLostError and message.startswith("Rank 1 died")


def test_the_default_groups_backend_and_device_do_not_matter(run):
    def job(rank):
        dist.group.WORLD.bound_device_id = torch.device("xpu:0")  # what init_process_group(device_id=) sets
        count = dist.get_pg_count()
        with Checkpointer(run, tiny_state(1)) as ckpt:
            ckpt.save(1)
            assert dist.get_pg_count() == count

    run_ranks(3, job, timeout=SOON)
    assert committed_steps(run) == [1]


@pytest.mark.parametrize("setting", [{"TORCH_GLOO_LAZY_INIT": "1"}, {"GLOO_SOCKET_IFNAME": "{0},{0}"}], ids=str)
def test_the_users_gloo_settings_work(run, setting):
    def job(rank):
        os.environ.update({name: value.format(os.environ["GLOO_SOCKET_IFNAME"]) for name, value in setting.items()})
        with contextlib.suppress(KeyError), Checkpointer(run, tiny_state(1)) as ckpt:
            ckpt.save(1)
            if rank == 1:
                raise KeyError
            assert caught(ckpt.save, 2)[1].startswith("Rank 1 left the job")
        dist.barrier()

    run_ranks(3, job, timeout=SOON)


@pytest.mark.parametrize("wrong", [[1], [0, 1, 2]], ids=["one", "all"])
def test_a_failed_set_up_names_its_cause_on_all_ranks_and_can_be_tried_again(run, wrong):
    def job(rank):
        right = os.environ["GLOO_SOCKET_IFNAME"]
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0" if rank in wrong else right
        error = caught(Checkpointer, run, tiny_state())
        os.environ["GLOO_SOCKET_IFNAME"] = right
        with Checkpointer(run, tiny_state()) as ckpt:
            ckpt.save(1)
        return error

    for kind, message in run_ranks(3, job, timeout=SOON):
        assert kind is RankLostError and any(message.startswith(f"Rank {rank} could not connect") for rank in wrong)
        assert "Unable to find address for: nosuch0" in message and "GLOO_SOCKET_IFNAME is 'nosuch0'" in message


def test_a_rank_that_does_not_construct_the_checkpointer_is_named(run):
    def job(rank):
        return rank == 1 or caught(lambda: Checkpointer(run, tiny_state(), timeout=2))

    for kind, message in run_ranks(3, job, timeout=SOON)[::2]:
        assert kind is RankLostError and message.startswith("Rank 1 died") and "must construct" in message


@on_linux
def test_a_store_that_outlives_a_job_gets_no_new_connection_and_blames_nobody_for_old_failures(run):
    def job(rank, port):
        store, prefix_store, errors = dist.TCPStore("127.0.0.1", port, 3, rank == 0), dist.PrefixStore, []
        for attempt in range(2):
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=3)
            wire = Wire()
            dist.PrefixStore = lambda name, inner: prefix_store(name, store if name == "dist_ckpt/0" else inner)
            with contextlib.closing(GlooGroup(600)) as group:
                dist.PrefixStore, sockets = prefix_store, set(wire.opened().values())
                dist.barrier()
                if rank == 1 + attempt:
                    group.leave("has had enough")
                errors.append(caught(group.gather, int)[1].split(".")[0])
                assert set(wire.opened().values()) <= sockets
                dist.barrier()
        return errors

    with reserved_port() as port:
        assert run_ranks(3, job, port, timeout=SOON) == [["Rank 1 has had enough", "Rank 2 has had enough"]] * 3


def ring(group, sizes, pause=0.0):
    rank, source = group.rank, (group.rank - 1) % group.size
    incoming = bytearray(sizes[source])
    time.sleep(pause * rank)
    group.relay(memoryview(bytes([rank]) * sizes[rank]), (rank + 1) % group.size, memoryview(incoming), source)
    assert incoming == bytes([source]) * sizes[source]


@pytest.mark.parametrize("sizes", [[0, 5, 20_000_000], [9_000_000] * 2, [1] * 6], ids=["uneven", "two", "six"])
def test_a_ring_relays_bytes_between_collectives_and_beside_the_heartbeat(sizes):
    def job(rank):
        with contextlib.closing(GlooGroup(5)) as group:
            group.vote("restore", 0)
            ring(group, sizes)
            group.gather(ring, group, sizes, 0.6 * (len(sizes) == 3), slow=True)

    run_ranks(len(sizes), job, timeout=SOON)


@pytest.mark.parametrize("rounds", [0, 2], ids=["unconnected", "connected"])
@on_linux
def test_work_that_fails_on_one_rank_ends_all_relays_and_leaves_the_group_usable(rounds):
    def job(rank):
        def work():
            for number in range(8):
                if rank == 2 and number == rounds:
                    raise CorruptCheckpointError("A block is damaged.")
                ring(group, [100_000] * 4)

        with contextlib.closing(GlooGroup(600)) as group:
            before = descriptors()
            error = caught(lambda: group.gather(work, slow=True))
            group.gather(ring, group, [5] * 4, slow=True)
            return error, len(descriptors()) - len(before)

    expected = (CorruptCheckpointError, "On rank 2: A block is damaged."), 0
    assert run_ranks(4, job, timeout=SOON) == [expected] * 4


def test_a_connection_that_another_ranks_damage_has_cut_does_not_prevent_a_fallback():
    def job(rank):
        def work():
            raise [RelayError, RelayConnectError, CorruptCheckpointError][rank]("It failed.")

        with contextlib.closing(GlooGroup(600)) as group:
            return caught(lambda: group.gather(work, slow=True))

    assert run_ranks(3, job, timeout=SOON) == [(CorruptCheckpointError, "On rank 2: It failed.")] * 3


def test_a_rank_that_falls_silent_in_a_relay_is_named():
    def job(rank):
        def work():
            ring(group, [4] * 3)
            if rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            ring(group, [4] * 3)

        group = GlooGroup(2.5)
        return caught(lambda: group.gather(work, slow=True))

    with RankGroup(3, job) as ranks:
        for kind, message in ranks.results(SOON, ignore=[1])[::2]:
            assert kind is RankLostError and message.startswith("Rank 1 died")


@pytest.mark.parametrize("in_work", [False, True])
def test_a_relay_names_a_rank_that_died_before_it_was_connected(in_work):
    def job(rank):
        group = GlooGroup(600)
        dist.barrier()
        if rank == 1:
            os._exit(1)
        return caught(lambda: group.gather(ring, group, [4] * 3, slow=True) if in_work else ring(group, [4] * 3))

    for kind, message in run_ranks(3, job, may_die=True, timeout=SOON)[::2]:
        assert kind is RankLostError and message.startswith("Rank 1 died")


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_relay_that_is_cut_halfway_ends_at_once(victim):
    def job(rank):
        group, data, nothing = GlooGroup(600), bytearray([1 - rank]) * 100_000_000, memoryview(b"")
        pids = group.decide(list, os.getpid)

        def kill():
            while not data[0]:
                time.sleep(0.0005)
            os.kill(pids[victim], signal.SIGKILL)

        if rank == 0:
            return caught(group.relay, memoryview(data), 1, nothing, 1) or caught(group.gather, int)
        threading.Thread(target=kill).start()
        return caught(group.relay, nothing, 0, memoryview(data), 0) or caught(group.gather, int)

    kind, message = run_ranks(2, job, may_die=True, timeout=SOON)[1 - victim]
    assert kind is RankLostError and message.startswith(f"Rank {victim} died")


@pytest.mark.parametrize(("fault", "cause"), [("interface", "nosuch0"), ("descriptors", "Too many open files")])
def test_a_late_connection_that_fails_names_its_cause_on_all_ranks(fault, cause):
    def job(rank):
        with contextlib.closing(GlooGroup(600)) as group:
            if rank == 2 and fault == "interface":
                os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
            elif rank == 2:  # enough for the store's file, and too few for gloo
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(descriptors()) + 20,) * 2)
                spare = []
                with contextlib.suppress(OSError):
                    while True:
                        spare.append(os.dup(1))
                os.close(spare.pop())
                os.close(spare.pop())
            return caught(lambda: group.gather(ring, group, [4] * 3, slow=True))

    for kind, message in run_ranks(3, job, timeout=SOON):
        assert kind is CheckpointError and "On rank 2: This rank could not connect to rank" in message
        assert cause in message and "GLOO_SOCKET_IFNAME" in message
