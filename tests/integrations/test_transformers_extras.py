"""The frameworks are extras: the library neither needs nor loads them."""

import subprocess
import sys

EXTRAS = {"accelerate", "datasets", "lightning", "peft", "torchdata", "torchtitan", "transformers", "trl"}

SCRIPT = f"""
import sys
import dist_ckpt, dist_ckpt.cli, dist_ckpt.integrations

for name in dist_ckpt.__all__:
    getattr(dist_ckpt, name)
print(sorted({EXTRAS} & sys.modules.keys()))
sys.modules["transformers"] = None
try:
    import dist_ckpt.integrations.transformers
except ImportError as error:
    print(error)
"""


def test_importing_every_public_name_loads_no_extra_and_a_missing_one_is_named():
    loaded, error = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines()
    assert loaded == "[]"
    assert "pip install 'dist_ckpt[transformers]'" in error
