"""The package as a user gets it: installed outside the checkout, running the README's loop."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.launch.watching import ROOT
from tests.support.runs import committed_steps, entries

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not shutil.which("git"), reason="needs git"),
]


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Into a new environment that borrows the dependencies of this one. Returns its bin folder."""
    call(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, offline = folder / "bin/python", ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    call(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement, cwd=folder)
    assert call(python, "-c", "import dist_ckpt; print(dist_ckpt.__file__)", cwd=folder).startswith(str(packages))
    assert (packages / "dist_ckpt/py.typed").exists()
    assert [path.name for path in packages.iterdir() if not path.suffix] == ["dist_ckpt"]
    return folder / "bin"


def test_a_wheel_and_a_git_url_each_save_and_resume_the_readme_s_loop(tmp_path):
    source, job, run = tmp_path / "source", tmp_path / "job", str(tmp_path / "run")
    for name in ("dist_ckpt", "tests", "launch", "benchmarks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        call(*git, *command, cwd=source)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    from_wheel = install(next(tmp_path.glob("*.whl")), tmp_path / "from-wheel")
    from_git = install(f"git+{source.as_uri()}", tmp_path / "from-git")
    shutil.rmtree(source)
    job.mkdir()
    (job / "loop.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])

    def torchrun(ranks):
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        return call(from_wheel / "python", "-m", "torch.distributed.run", *options, "loop.py", run, cwd=job)

    assert torchrun(2).count("starting at step 0") == 2
    end = committed_steps(run)[-1]
    middle = committed_steps(run)[0]
    assert middle < end
    # The command that the first job recorded, run from another folder.
    output = call(from_git / "dist-ckpt", "resume", run, "--world-size=3", f"--step={middle}", "--yes", cwd=tmp_path)
    assert output.count(f"starting at step {middle}") == 3
    latest = entries(run)[-1].summary
    assert (latest.step, latest.world_size) == (end, 3)
    assert f"starting at step {end}" in torchrun(1)
