"""Races tutti against NVIDIA's NCCL on one GPU, with two ranks of one process, in nccl-tests' all_reduce.

python3 bench/nccl.py ALL_REDUCE_PERF OURS THEIRS

OURS and THEIRS are the two libraries, both named libnccl.so.2. NVIDIA's must be 2.30 or later, and the program must put
both ranks on GPU 0. Its threads must also meet after each initData, which waits for the whole GPU and so, with either
library, for the other thread's collective. Contenders take turns, and each is reported by its median. NCCL gets the
better of two settings.
"""

import os
import statistics
import subprocess
import sys
from collections import defaultdict

TURNS = 5
SWEEP = ["-b", "1K", "-e", "1G", "-f", "4", "-w", "20", "-n", "200"]
THREADS = {"a thread for each rank": ["-t", "2"], "one thread": ["-g", "2"]}
MOST_CHANNELS = {"NCCL_MIN_CTAS": "64", "NCCL_MAX_CTAS": "64", "NCCL_CGA_CLUSTER_SIZE": "0"}


def sweep(command: list[str], library: str, settings: dict[str, str]) -> dict[int, float]:
    """Returns the microseconds of a call out of place, by its size. The program fails if a result is wrong."""
    loopback = {"TUTTI_IFACE": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables = os.environ | loopback | settings | {"LD_PRELOAD": library, "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    output = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout
    rows = [line.split() for line in output.splitlines()]
    return {int(row[0]): float(row[5]) for row in rows if row and row[0].isdigit()}


def race(command: list[str], ours: str, theirs: str) -> None:
    contenders = {"tutti": (ours, {}), "default": (theirs, {}), "most channels": (theirs, MOST_CHANNELS)}
    turns = defaultdict(list)
    for _ in range(TURNS):
        for name, (library, settings) in contenders.items():
            turns[name].append(sweep(command, library, settings))

    def median(name: str, size: int) -> float:
        return statistics.median(turn[size] for turn in turns[name])

    print("| bytes | tutti, µs | NCCL, µs | NCCL over tutti |\n| ---: | ---: | ---: | ---: |")
    for size in turns["tutti"][0]:
        tutti, nccl = median("tutti", size), min(median("default", size), median("most channels", size))
        print(f"| {size} | {tutti:.1f} | {nccl:.1f} | {nccl / tutti:.2f} |")


if __name__ == "__main__":
    program, our_library, their_library = sys.argv[1:]
    for title, flags in THREADS.items():
        print(f"\nWith {title}:\n")
        race([program, *SWEEP, *flags], our_library, their_library)
