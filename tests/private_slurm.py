"""A SLURM cluster of one node, on loopback, that belongs to the current user."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from support import free_port, wait_until

PATH = f"{os.environ['PATH']}:/usr/sbin"
INSTALLED = all(shutil.which(name, path=PATH) for name in ["slurmctld", "slurmd", "munged", "sbatch"])
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextmanager
def private_slurm(folder):
    """SLURM's commands reach it, and no other cluster, while the block lasts."""
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "folder": folder}
    (folder / "slurm.conf").write_text(CONFIG.format(ports=[free_port(), free_port()], **names))
    with ExitStack() as running:

        def start(program, *arguments):
            command = [shutil.which(program, path=PATH), *arguments]
            running.callback(running.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).terminate)

        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        running.callback(os.environ.pop, "SLURM_CONF")
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: ask("sinfo", "--noheader", "--partition=main", "--format=%T") == "idle", 60)
        try:
            yield
        finally:
            ask("scancel", "--me")
            wait_until(lambda: not ask("squeue", "--noheader"))
