"""How long a failing call is tried, on a clock that only the pauses move."""

import types

import pytest

from dist_ckpt.storage import retries
from dist_ckpt.storage.retries import Contact, Outlook


@pytest.fixture
def seconds_until_giving_up(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    def fail(contact, outlook, deadline=480.0, after=0.0):
        clock.now += after
        started, tries = clock.now, 1
        while (pause := contact.pause(outlook, tries, started, deadline)) is not None:
            assert pause <= 5
            clock.now, tries = clock.now + pause + 0.001, tries + 1
        return round(clock.now - started)

    return fail


def test_a_store_that_has_never_answered_gets_seconds(seconds_until_giving_up):
    contact = Contact()
    assert [seconds_until_giving_up(contact, Outlook.NO_CONTACT) for _ in range(2)] == [8, 1]
    assert seconds_until_giving_up(Contact(), Outlook.PASSING) == 479
    assert seconds_until_giving_up(Contact(), Outlook.FINAL) == 0
    contact.is_vouched_for = True
    assert seconds_until_giving_up(contact, Outlook.NO_CONTACT) == 479


def test_one_outage_costs_one_deadline(seconds_until_giving_up):
    contact = Contact()
    contact.note_success()
    assert seconds_until_giving_up(contact, Outlook.NO_CONTACT, deadline=2.0) == 2  # too brief to speak for others
    assert [seconds_until_giving_up(contact, Outlook.NO_CONTACT) for _ in range(2)] == [479, 48]
    assert seconds_until_giving_up(contact, Outlook.NO_CONTACT, after=60.0) == 479
    contact.note_success()
    assert seconds_until_giving_up(contact, Outlook.NO_CONTACT) == 479


def test_every_call_that_clears_up_after_a_failure_is_brief(seconds_until_giving_up):
    contact = Contact()
    contact.note_success()
    waits = [seconds_until_giving_up(contact, Outlook.NO_CONTACT, deadline) for deadline in (480, 480, 480, 3, 480)]
    assert waits == [479, 48, 48, 0, 48]
    assert seconds_until_giving_up(contact, Outlook.NO_CONTACT, after=-40.0) == 48  # beside the last, on another thread
    assert seconds_until_giving_up(contact, Outlook.NO_CONTACT, after=-300.0) == 479  # it began before any gave up


def test_a_call_that_gives_up_a_moment_later_does_not_prolong_the_clearing_up(monkeypatch):
    clock, contact = types.SimpleNamespace(now=479.0), Contact()
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    for clock.now, started in [(479.0, 0.0), (480.0, 1.0), (479.5 + 48, 479.5)]:
        assert contact.pause(Outlook.PASSING, 1, started, 480.0) is None
