"""The launch files, as far as they can be checked with no SLURM, Kubernetes or Docker engine."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import yaml

from dist_ckpt.cli import main
from launch import train
from tests.launch.watching import ROOT

SCRIPTS = [ROOT / "launch/elastic.sh", ROOT / "launch/slurm.sbatch"]
SLURM = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "4"}
STAND_INS = {
    "dist-ckpt": 'printf "%s\\0" "$@" > "$NOTES/arguments"; exit "${EXIT_WITH:-0}"',
    "srun": 'while [ "${1#-}" != "$1" ]; do shift; done; [ -z "$CANCELLED" ] || kill -TERM $PPID; exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then printf "n1\\nn2\\n"; else echo "$@" > "$NOTES/scontrol.txt"; fi',
}


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool}")


def compose_services(**variables):
    command = ["docker-compose", "-f", ROOT / "docker/compose.yaml", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))["services"]


@pytest.fixture
def run_script(tmp_path):
    """Runs a launch script beside stand-ins that only take notes."""
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "NOTES": str(tmp_path)}
    return lambda command, variables: subprocess.call(command, cwd=ROOT, env=environment | variables)


@pytest.fixture
def plan_of(run_script, tmp_path, capsys, monkeypatch):
    """What the real `dist-ckpt resume` makes of the command that a launch file builds, on an empty local run."""

    def plan(command, variables):
        assert run_script(command, variables) == 0
        verb, _, *arguments = (tmp_path / "arguments").read_text().split("\0")[:-1]
        monkeypatch.chdir(ROOT)
        with pytest.raises(SystemExit) as exit:
            main([verb, str(tmp_path / "run"), "--dry-run", "--json", *arguments])
        assert exit.value.code == 0
        script, *own = arguments[arguments.index("--") + 1 :]
        assert script == "launch/train.py"
        monkeypatch.setenv("RANK", "0")
        args = train.parse_arguments(["--location=run", *own])
        found = json.loads(capsys.readouterr().out)
        assert all(args.batch % size == 0 for size in found["world_sizes"])
        return found

    return plan


@needs("shellcheck")
def test_shellcheck():
    subprocess.run(["shellcheck", *SCRIPTS], check=True)


def test_slurm_starts_one_agent_a_node(plan_of, tmp_path):
    (text := tmp_path / "my text").write_text("some words " * 200)
    plan = plan_of(["bash", SCRIPTS[1], "run", "launch/train.py", "--text", str(text)], SLURM)
    assert plan["world_sizes"] == [8]
    assert "--rdzv-endpoint=n1:20042" in plan["command"]
    assert plan["command"][-1] == str(text)


@pytest.mark.parametrize(
    ("code", "cancelled", "requeues"),
    [(75, "", True), (128 + signal.SIGUSR1, "", True), (75, "yes", False), (0, "", False), (1, "", False)],
)
def test_slurm_requeues_only_at_the_time_limit(run_script, tmp_path, code, cancelled, requeues):
    variables = SLURM | {"EXIT_WITH": str(code), "CANCELLED": cancelled}
    assert run_script(["bash", SCRIPTS[1], "run", "launch/train.py"], variables) == code
    assert [note.read_text() for note in tmp_path.glob("scontrol.txt")] == ["requeue 42\n"] * requeues


def test_the_kubernetes_manifest_holds_together(plan_of):
    service, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    variables = {entry["name"]: entry.get("value", "0") for entry in container["env"]}
    plan = plan_of(container["command"] + container["args"], variables)
    assert plan["world_sizes"][-1] == job["spec"]["completions"] * container["resources"]["limits"]["nvidia.com/gpu"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert service["metadata"]["name"] == pod["spec"]["subdomain"]
    endpoint = f"{job['metadata']['name']}-0.{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert f"--rdzv-endpoint={endpoint}" in plan["command"]
    assert int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < pod["spec"]["terminationGracePeriodSeconds"]
    assert container["imagePullPolicy"] == "IfNotPresent"
    (name,) = (entry["valueFrom"]["fieldRef"]["fieldPath"] for entry in container["env"] if entry["name"] == "RDZV_ID")
    assert "controller-uid" in name
    preempted = job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]
    assert (preempted["containerName"], preempted["values"]) == (container["name"], [75])


@needs("docker-compose")
def test_the_compose_file_starts_two_nodes_that_meet(plan_of):
    services = compose_services()
    for name, is_host in (("node0", 1), ("node1", 0)):
        node = services[name]
        assert os.path.isfile(os.path.join(node["build"]["context"], node["build"]["dockerfile"]))
        plan = plan_of(node["entrypoint"] + node["command"], node["environment"])
        assert plan["world_sizes"] == [2, 4]
        assert {"--rdzv-endpoint=node0:29400", f"--local-addr={name}"} <= set(plan["command"])
        assert f"--rdzv-conf=last_call_timeout=10,is_host={is_host}" in plan["command"]
        assert node["environment"]["AWS_SECRET_ACCESS_KEY"] == services["s3"]["environment"]["AWS_SECRET_ACCESS_KEY"]
    assert not any("ports" in service for service in services.values())


@needs("docker-compose")
def test_the_compose_file_takes_a_local_image():
    services = compose_services(TRAINER_IMAGE="mine:1")
    assert {(services[name]["image"], services[name]["pull_policy"]) for name in ("node0", "node1")} == {
        ("mine:1", "never")
    }


def test_the_image_gets_the_files_that_it_copies():
    copies = re.findall(r"^COPY (.*) \S+$", (ROOT / "docker/Dockerfile").read_text(), re.MULTILINE)
    sources = {name for line in copies for name in line.split()}
    assert sources == set(re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in sources)
