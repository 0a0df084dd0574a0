"""A real Slurm in a folder: a controller, and two nodes that are both this machine."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=16817
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
TmpFS={folder}/tmp-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
# The nodes claim what the batch scripts ask for, so that those run unchanged.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16818 CPUs=32 {memory} Gres=gpu:4
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16819 CPUs=32 {memory} Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(1)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, **keywords):
        arguments = list(map(str, command))
        return subprocess.check_output(arguments, env=self.environment, text=True, **keywords)

    def field(self, job, name):
        return self("squeue", "--noheader", "--states=all", "-j", job, "-O", f"{name}:40").strip()

    def _configure(self):
        folder = self.folder
        for name in ("state", "tmp-node1", "tmp-node2"):
            (folder / name).mkdir()
        for index in range(4):  # Slurm hands out any device as a GPU
            (folder / f"gpu{index}").symlink_to(os.devnull)
        host = socket.gethostname().split(".")[0]
        (folder / "slurm.conf").write_text(
            SETTINGS.format(host=host, folder=folder, memory="RealMemory=131072")
        )
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(64))

    @contextlib.contextmanager
    def _daemon(self, name, *command):
        with (
            (self.folder / f"{name}.log").open("w") as log,
            subprocess.Popen(command, env=self.environment, stdout=log, stderr=log) as process,
        ):
            try:
                yield
            finally:
                if process.poll() is not None:
                    print(f"{name} ended early:\n{Path(log.name).read_text()}")
                process.terminate()

    @contextlib.contextmanager
    def running(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run `make slurm-test`."
        self._configure()
        paths = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{flag}={self.folder}/munge.{suffix}" for flag, suffix in paths.items()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._daemon("munge", "munged", "--foreground", "--force", *munge))
            wait_until((self.folder / "munge.socket").exists, "munge", 20)
            stack.enter_context(self._daemon("controller", "slurmctld", "-D"))
            for node in ("node1", "node2"):
                stack.enter_context(self._daemon(node, "slurmd", "-D", "-N", node))
            wait_until(lambda: self("sinfo", "-h", "-o", "%D %T").strip() == "2 idle", "nodes", 60)
            try:
                yield self
            finally:
                self("scancel", "--partition=all")
                wait_until(lambda: not self("squeue", "--noheader"), "the jobs to end", 90)
