import logging
import threading
from pathlib import Path

from dist_ckpt import Checkpointer
from tests.support.runs import committed_steps, flip_byte, folder_of, save_steps, tiny_state


def test_each_kind_comes_with_its_bytes_and_time(run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dist_ckpt")
    save_steps(run, [1, 2])
    flip_byte(folder_of(run, 2), "rank-00000.json")
    events, caught_up = [], threading.Event()

    def on_event(event):
        events.append(event)
        if event.kind == "backed_up":
            caught_up.set()

    with Checkpointer(
        run, tiny_state(), keep_last=1, backup_to=tmp_path / "b", backup_keep_last=1, on_event=on_event
    ) as ckpt:
        ckpt.restore()
        assert caught_up.wait(60)
        folder = ckpt.save_async(3).result()
    kinds = [(event.kind, event.step) for event in events]
    assert kinds == [
        *[("skipped", 2), ("restored", 1), ("backup_failed", 2), ("backed_up", 1), ("staged", 3), ("committed", 3)],
        *[("deleted", 1), ("deleted", 2), ("backed_up", 3), ("deleted", 1)],
    ]
    assert "rank-00000.json" in events[0].detail and "rank-00000.json" in events[2].detail
    assert all(event.bytes > 0 and event.seconds > 0 for event in (events[1], *events[3:]))
    assert (events[5].location, events[5].bytes) == (folder, sum(p.stat().st_size for p in Path(folder).glob("rank-*")))
    levels = {" ".join(record.message.split()[1:3]): record.levelname for record in caplog.records}
    assert (levels["2 skipped"], levels["3 committed"]) == ("WARNING", "INFO")


def test_a_callback_that_raises_breaks_no_save(run, caplog):
    save_steps(run, [1, 2], on_event=lambda event: 1 / 0)
    assert committed_steps(run) == [1, 2]
    assert "The on_event callback raised" in caplog.text
