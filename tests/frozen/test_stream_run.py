"""A stream's position holds only counts, so any change to its random choices or its cuts would move old runs."""

import json

import pytest

from dist_ckpt import Checkpointer
from tests.data.streams import joined, take
from tests.frozen import stream_job
from tests.frozen.listing import sound_steps
from tests.support.ranks import run_ranks

pytest.importorskip("datasets")


def test_the_stream_goes_on_with_the_same_batches_at_another_size(thaw, tmp_path):
    folder, sources = thaw(stream_job.NAME), stream_job.sources(tmp_path)

    def go_on(rank):
        stream = stream_job.build(sources)
        with Checkpointer(folder / "run", {"data": stream}) as ckpt:
            assert ckpt.restore().step == stream_job.STEP
        return take(stream, stream_job.LATER_STEPS)

    assert joined(run_ranks(2, go_on)) == json.loads((folder / "batches.json").read_text())
    assert sound_steps(folder / "run") == [stream_job.STEP]
