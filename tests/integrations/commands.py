import pytest

from dist_ckpt.cli import main


def run_commands(run, folder):
    """Each must succeed. The exports, made from a backup, are named after their formats."""
    copy = folder / "copy"
    exports = [["export", copy, folder / kind, "--format", kind] for kind in ("safetensors", "torch", "dcp")]
    for words in (["list", run], ["inspect", run], ["verify", run], ["backup", run, copy], *exports):
        with pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
        assert ended.value.code == 0, words
