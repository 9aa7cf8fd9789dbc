"""A real SLURM cluster on `tests.machines`, with a key and a configuration of its own."""

import os
import shutil
import subprocess

from tests.jobs import Job, until
from tests.machines import name_hosts

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
SlurmdTimeout=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
KillOnBadExit=1
WaitTime=1
NodeName=n[1-{count}] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def why_unavailable():
    missing = [name for name in PROGRAMS if shutil.which(name) is None]
    return f"it needs {', '.join(missing)}, from slurm-wlm and munge" if missing else None


class Slurm:
    """The first host is its head. It ends a step with its first task, unless told not to."""

    def __init__(self, folder, hosts):
        folder.mkdir()
        names = [f"n{number}" for number in range(1, len(hosts))]
        self.head, *self._workers = name_hosts(folder, hosts, ["head", *names])
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, count=len(names)))
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = Job(folder)
        self._daemons.environment = self.environment
        self.slurmd = {}

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for daemon in self._daemons.nodes:
            daemon.kill()
            daemon.wait()

    def ask(self, *command):
        environment = os.environ | self.environment
        words = [*self.head.prefix, *command]
        return subprocess.run(words, env=environment, capture_output=True, text=True).stdout.strip()

    def _start(self):
        folder, start = self._daemons.folder, self._daemons.command
        (folder / "key-file").touch(0o600)
        (folder / "key-file").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/{kind}-file" for kind in ("key", "pid", "seed")]
        start("-Ff", f"--socket={folder}/munge", *files, host=self.head, program=["munged"])
        until((folder / "munge").exists, "munged")
        start("-D", host=self.head, program=["slurmctld"])
        for worker in self._workers:
            self.slurmd[worker.name] = start("-D", host=worker, program=["slurmd"])
        until(self._is_idle, "the hosts to be idle")

    def _is_idle(self):
        assert all(daemon.poll() is None for daemon in self._daemons.nodes), self._daemons.output
        return self.ask("sinfo", "-ho", "%t") == "idle"
