"""Cloud notices, from mock services on loopback."""

import os
import time

import pytest
import torch.distributed as dist

from dist_ckpt import Best, Checkpointer, CloudNotice, UsageError
from dist_ckpt.runtime import Runtime
from tests.support.metadata import after_some_polls, azure_event, service
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, tiny_state
from tests.test_preemption import until_preempted

TERMINATE = "TERMINATE_ON_HOST_MAINTENANCE"


class Clock:
    """The library's time, which stands still unless a test moves it."""

    def __init__(self, monkeypatch):
        self.start, self.minutes = float(int(time.time())), 0
        monkeypatch.setattr(Runtime, "time", lambda _: self.at(self.minutes))
        monkeypatch.setattr(Runtime, "monotonic", lambda _: self.minutes * 60.0)

    def at(self, minutes):
        return self.start + minutes * 60


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def train(run, server, steps, changes=None, clock=None, **options):
    """The step at which the job stopped, or None. `changes` sets the service's state by step. A step is a minute."""

    def at_step(step):
        ckpt.wait()
        vars(server).update((changes or {}).get(step, {}))
        if clock:
            clock.minutes = step
        after_some_polls(server)

    with Checkpointer(run, tiny_state(), notice=server.notice, every_steps=10**6, **options) as ckpt:
        ckpt.restore()
        return until_preempted(ckpt, steps, at_step)


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_a_notice_stops_the_job_and_not_its_restart(run, cloud):
    with service(cloud) as server:

        def show_at_three(step):
            server.shown |= step == 3
            after_some_polls(server)

        with Checkpointer(run, tiny_state(), notice=server.notice) as ckpt:
            assert until_preempted(ckpt, range(1, 6), show_at_three) == 3
        with Checkpointer(run, tiny_state(), notice=server.notice) as ckpt:
            ckpt.restore()
            assert until_preempted(ckpt, range(4, 7), show_at_three) is None
    assert committed_steps(run) == [3]


def test_a_notice_that_came_too_late_for_one_checkpointer_stops_the_next(run):
    def job(rank):
        with service("gcp") as server:
            with Checkpointer(run, tiny_state(), every_steps=100, notice=server.notice):
                server.shown = True
                after_some_polls(server)
            with Checkpointer(run, tiny_state(), notice=server.notice) as ckpt:
                return until_preempted(ckpt, [1, 2])

    assert run_ranks(1, job) == [1]


def test_an_old_notice_is_ignored_although_the_service_was_down_at_the_start(run, caplog):
    with service("gcp", shown=True, is_down=True) as server, Checkpointer(run, {}, notice=server.notice) as ckpt:

        def recover_at_three(step):
            server.is_down = step < 3
            after_some_polls(server)

        assert until_preempted(ckpt, range(1, 6), recover_at_three) is None
    assert caplog.text.count("Cannot read gcp's preemption notice") == 1


def test_a_notice_on_one_machine_stops_all_ranks(run):
    def job(rank):
        os.environ["LOCAL_RANK"] = "0"  # a machine for each rank
        with service("aws") as server, Checkpointer(run, tiny_state(), notice=server.notice) as ckpt:

            def show(step):
                server.shown |= (rank, step) == (2, 2)
                after_some_polls(server)
                dist.barrier()

            return until_preempted(ckpt, range(1, 9), show)

    assert set(run_ranks(3, job)) in ({2}, {3})


def test_a_wrong_cloud_or_endpoint_is_refused(run):
    with pytest.raises(UsageError, match='"aws", "gcp" or "azure"'):
        Checkpointer(run, {}, notice="ec2")
    with pytest.raises(UsageError, match="must be a URL"):
        CloudNotice("aws", endpoint="127.0.0.1:80")


@pytest.mark.parametrize("status", [None, 403, 404, 405])
def test_aws_is_read_without_a_token_and_asked_for_one_only_once(run, status):
    with service("aws", token_status=status, allows_v1=True) as server:
        assert train(run, server, range(1, 6), {3: {"shown": True}}) == 3
    assert server.token_requests == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [({"token_status": 403, "allows_v1": True}, {"token_status": 200, "allows_v1": False}), ({}, {"token": "second"})],
    ids=["tokens become required", "the token expires"],
)
def test_aws_is_asked_for_a_token_again_after_a_401(run, before, after, caplog):
    with service("aws", **before) as server:
        assert train(run, server, range(1, 6), {2: after, 4: {"shown": True}}) == 4
    assert server.token_requests == 2
    assert "Cannot read" not in caplog.text


def test_a_token_that_is_required_and_cannot_be_had_names_the_hop_limit(run, caplog):
    with service("aws", token_status=403) as server:
        assert train(run, server, [1, 2]) is None
    assert caplog.text.count("HttpPutResponseHopLimit") == 1


def test_a_job_that_starts_in_aws_s_two_minutes_saves_before_they_end(run, clock):
    end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(clock.at(1.5)))
    with service("aws", shown=True, spot_time=end) as server:
        assert train(run, server, [1], clock=clock) is None
    assert committed_steps(run) == [1]


def test_gcp_s_maintenance_stops_the_job_once_and_a_live_migration_never(run, clock):
    changes = {1: {"maintenance": "MIGRATE_ON_HOST_MAINTENANCE"}, 3: {"maintenance": TERMINATE}, 9: {"shown": True}}
    with service("gcp") as server:
        assert train(run, server, range(1, 6), changes, clock) == 3
        assert train(run, server, range(4, 12), changes, clock) == 9
    assert committed_steps(run) == [3, 5, 7, 9]


def test_the_extra_saves_need_no_better_metric_and_end_with_the_notice(run, clock):
    with service("gcp", maintenance=TERMINATE) as server:
        best = Best("loss", only_on_improvement=True)
        assert train(run, server, range(1, 9), {5: {"maintenance": "NONE"}}, clock, best=best) is None
    assert committed_steps(run) == [2, 4]


def test_gcp_s_preemption_is_seen_although_its_other_key_cannot_be_read(run):
    with service("gcp", maintenance=None) as server:
        assert train(run, server, range(1, 6), {3: {"shown": True}}) == 3


@pytest.mark.parametrize("is_there_at_the_start", [True, False])
def test_a_far_azure_event_stops_the_job_when_it_is_near(run, clock, is_there_at_the_start):
    events = [azure_event("Redeploy", clock.at(60))]
    changes = {1: {"events": events}, 59: {"events": [azure_event("Redeploy")]}}
    with service("azure", events=events * is_there_at_the_start) as server:
        assert train(run, server, [1, 29, 30, 44, 45, 53, 54, 55, 56], changes, clock) == 55
        assert train(run, server, range(56, 61), changes, clock) == 59  # its start is a new notice
        assert train(run, server, [60], changes, clock) is None
    assert committed_steps(run) == [30, 45, 53, 55, 57, 59]


def test_a_far_azure_event_is_remembered_while_the_service_is_down(run, clock):
    with service("azure", events=[azure_event("Reboot", clock.at(15))]) as server:
        assert train(run, server, [1, 9, 10, 11], {1: {"is_down": True}}, clock) == 10


def test_an_azure_event_that_is_cancelled_or_put_off_stops_nothing(run, clock):
    changes = {2: {"events": [azure_event("Reboot", clock.at(9000))]}, 12: {"events": []}}
    with service("azure", events=[azure_event("Reboot", clock.at(15))]) as server:
        assert train(run, server, [1, 2, 11, 12, 9000], changes, clock) is None
    assert committed_steps(run) == []


@pytest.mark.parametrize(("not_before", "stop"), [("", 2), ("soon", 2), ("2099-01-01T00:00:00Z", None)])
def test_an_azure_event_with_no_readable_time_is_due_at_once(run, not_before, stop):
    with service("azure") as server:
        assert train(run, server, [1, 2, 3], {2: {"events": [azure_event("Reboot", not_before)]}}) == stop


def test_an_old_notice_on_one_machine_makes_all_ranks_save(run):
    def job(rank):
        os.environ["LOCAL_RANK"] = "0"
        with pytest.MonkeyPatch.context() as patch, service("gcp", maintenance=TERMINATE * (rank == 2)) as server:
            return train(run, server, [1, 2, 3], clock=Clock(patch))

    assert run_ranks(3, job) == [None] * 3
    assert committed_steps(run) == [2]
