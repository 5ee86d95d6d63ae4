from tests.support.commands import dist_ckpt


def run_commands(run, folder):
    """Each must succeed. The exports, made from a backup, are named after their formats."""
    copy = folder / "copy"
    exports = [["export", copy, folder / kind, "--format", kind] for kind in ("safetensors", "torch", "dcp")]
    for words in (["list", run], ["inspect", run], ["verify", run], ["backup", run, copy], *exports):
        assert dist_ckpt(*words).code == 0, words
