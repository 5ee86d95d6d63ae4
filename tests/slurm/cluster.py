"""A private SLURM cluster of two nodes on loopback. It uses no system service, and nothing outside its folder."""

import contextlib
import getpass
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.launch.watching import PATIENCE, ROOT
from tests.support.s3 import reserved_port

NODES = ("127.0.0.1", "127.0.0.2")  # the job meets at the first node's name, which must resolve
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=30  # a requeued job waits this long
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=120
GresTypes=gpu
NodeName={nodes[0]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=16 Gres=gpu:1
NodeName={nodes[1]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=16 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.3)


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons = folder, []
        # Inside another cluster's job, its variables would steer these commands.
        outside = {name: value for name, value in os.environ.items() if not re.match("SLURM|SBATCH|SRUN", name)}
        self._environment = outside | {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        assert all(daemon.poll() is None for daemon in self.daemons), "a daemon has exited"
        words = [str(word) for word in command]
        return subprocess.check_output(words, cwd=ROOT, env=self._environment, text=True, timeout=120).strip()

    def job(self, number):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", number)))

    @contextlib.contextmanager
    def daemon(self, *command):
        """Its output goes to the test's, so pytest shows it on a failure."""
        with subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=sys.stderr) as process:
            self.daemons.append(process)
            try:
                yield
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                process.kill()

    def end_jobs(self):
        """A job's processes would outlive the daemons."""
        for number in self.run("squeue", "--noheader", "--format=%i").split():
            self.run("scancel", number)
        wait_until(lambda: not self.run("squeue", "--noheader"), "the jobs had ended")


@contextlib.contextmanager
def slurm_cluster():
    missing = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=PATH)]
    assert not missing, f"{missing} not found. On Debian: apt-get install munge slurmctld slurmd slurm-client"
    host = socket.gethostname()
    assert socket.gethostbyname(host).startswith("127."), f"SLURM listens on {host}, which must be a loopback name"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        ports = [stack.enter_context(reserved_port()) for _ in range(3)]
        folder.chmod(0o755)  # munged insists
        settings = {"host": host.partition(".")[0], "user": getpass.getuser(), "nodes": NODES}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, ports=ports, **settings))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null Flags=no_gpu_env\n")  # the ranks use the CPU
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))

        cluster = Cluster(folder)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(cluster.daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files))
        wait_until(lambda: cluster.run("true") or (folder / "munge.socket").exists(), "munged listened")
        stack.enter_context(cluster.daemon("slurmctld", "-D"))
        for name in NODES:
            stack.enter_context(cluster.daemon("slurmd", "-D", "-N", name))
        wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%t %D") == "idle 2", "both nodes were idle")
        stack.callback(cluster.end_jobs)
        yield cluster
