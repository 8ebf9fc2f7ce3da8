"""Disturbs one rank in each of many jobs of train.py, and compares their checkpoints with an undisturbed job's."""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STEPS, WARM_STEPS = 16, 3
PATIENCE = 200  # PyTorch's watchdog sleeps for a minute before it ends a process


class Job:
    """Two ranks on one host, or on two pretend ones. One of them is the victim."""

    def __init__(self, style, hosts, fault, victim):
        self.style, self.fault, self.victim, self.survivor = style, fault, victim, 1 - victim
        self.name = f"{style} on {hosts} hosts, {fault} for rank {victim}"
        self.folder = Path(tempfile.mkdtemp(dir=scratch.name))
        self.ranks = [self.start(rank, hosts) for rank in range(2)]

    def start(self, rank, hosts):
        variables = {"NCCL_HOSTID": f"host{rank % hosts}", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        if self.fault == "no memory":
            # Peers cannot map such memory, so each rank needs its window.
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        full_at = WARM_STEPS + 1 if self.fault == "no memory" else -1
        if full_at >= 0 and rank == self.victim:
            # Otherwise the survivor's request for a dump can keep this rank in PyTorch's destructor for 8 minutes,
            # and the GPU full for the next job. The survivor keeps PyTorch's defaults.
            variables["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        command = [sys.executable, Path(__file__).with_name("train.py"), self.folder, rank, self.style, STEPS, full_at]
        with (self.folder / f"log {rank}").open("w") as log:
            return subprocess.Popen([str(word) for word in command], env=os.environ | variables, stdout=log, stderr=log)

    def await_file(self, name):
        while (
            not (self.folder / name).exists() and self.ranks[self.victim].poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.002)
        return time.monotonic()

    def disturb(self, fraction):
        """Signals the victim when that fraction of a step has passed."""
        before = self.await_file(f"checkpoint {self.victim} {WARM_STEPS - 1}")
        time.sleep(fraction * (self.await_file(f"checkpoint {self.victim} {WARM_STEPS}") - before))
        victim = self.ranks[self.victim]
        if self.fault == "a kill":
            victim.kill()
            return
        if self.fault == "a stop":
            victim.send_signal(signal.SIGSTOP)
            time.sleep(10)
            victim.send_signal(signal.SIGCONT)
        self.status(self.victim)

    def starve(self):
        self.await_file("waiting")
        (self.folder / "fill").touch()
        self.status(self.victim)

    def status(self, rank):
        try:
            return self.ranks[rank].wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.ranks[rank].kill()
            return None

    def log(self, rank):
        return (self.folder / f"log {rank}").read_text()

    def checkpoints(self):
        return {path.name: text for path in self.folder.glob("checkpoint *") if (text := path.read_text())}

    def faults(self, right):
        statuses = [self.status(rank) for rank in range(2)]
        written = self.checkpoints()
        if wrong := sorted(name for name, text in written.items() if text != right[name]):
            yield f"wrong: {wrong}"
        if None in statuses:
            yield f"a rank hung: {statuses}"
        elif self.fault in ("nothing", "a stop"):
            if any(statuses) or len(written) != 2 * STEPS:
                yield f"it did not finish: {statuses}"
        elif not all(statuses):
            yield f"a rank ended with success: {statuses}"
        elif not re.search(f"nccl.*tutti: .*rank {self.victim} ", self.log(self.survivor)):
            yield "the survivor's error does not name the victim"
        if self.fault == "no memory" and "out of memory" not in self.log(self.victim):
            yield "the victim's error does not name the cause"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=20)
parser.add_argument("--only-kills", action="store_true")
parser.add_argument("--hosts", type=int, nargs="+", default=[1, 2], help="NVIDIA's library needs 2")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
scratch, deadline, chance = tempfile.TemporaryDirectory(), time.monotonic() + PATIENCE, random.Random(options.seed)

styles, hosts = ["ddp", "fsdp2"], options.hosts
references = {style: Job(style, hosts[0], "nothing", 0) for style in styles}
jobs = [
    *references.values(),
    *(Job(styles[i % 2], hosts[i // 4 % len(hosts)], "a kill", i // 2 % 2) for i in range(options.kills)),
]
starved = []
if not options.only_kills:
    jobs += [Job(style, hosts[0], "a stop", victim) for victim, style in enumerate(styles)]
    starved = [Job(style, hosts[0], "no memory", 1) for style in styles]
with ThreadPoolExecutor(len(jobs)) as pool:
    list(pool.map(Job.disturb, jobs, [chance.random() for _ in jobs]))
for job in starved:  # last and in turn, since each fills the GPU
    job.starve()

failed = 0
for job in jobs + starved:
    faults = list(job.faults(references[job.style].checkpoints()))
    print(f"{job.name}: {len(job.checkpoints())} checkpoints, {'; '.join(faults) or 'all is well'}")
    if faults and failed < 2:
        print(job.log(job.victim)[-1500:], job.log(job.survivor)[-2500:], sep="\n")
    failed += bool(faults)
print(f"{failed} of {len(jobs + starved)} jobs went wrong")
sys.exit(failed > 0)
