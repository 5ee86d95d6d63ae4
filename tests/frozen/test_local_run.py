from pathlib import Path

from tests.frozen import local_job
from tests.frozen.listing import sound_steps
from tests.local.support import Cluster


def test_the_nodes_of_a_frozen_run_are_resumed_with_one_of_them_lost(thaw):
    folder = Path(thaw(local_job.NAME))
    cluster = Cluster(folder, folder / "run")
    assert cluster.restore("abc")[0] == (2, "location")  # it is a copy so far
    local_job.relocate(cluster.location)
    assert cluster.restore("ca") == ((4, "local"), "")
    assert cluster.restore("bc", which=3)[0] == (3, "local")  # of the job before, which the claim names
    cluster.train("ca", 8)
    assert sound_steps(cluster.location) == [2, 5, 8]  # step 4 was due there, and is made up for
