"""Times tutti on one GPU, beside PyTorch's Gloo and a plain copy on the device.

python3 bench/gpu.py TUTTI

Contenders take turns, and each is reported by its median.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

SIZES = {
    "8 B": 8,
    "1 KiB": 1 << 10,
    "32 KiB": 32 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "256 MiB": 256 << 20,
    "1 GiB": 1 << 30,
}
WIDTHS = ("8", "4")
TURNS = 3


def microseconds(call: Callable[[], object], calls: int) -> float:
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls * 1e6


def copy(size: int) -> float:
    dst, src = torch.empty(size // 4, device="cuda"), torch.ones(size // 4, device="cuda")
    return microseconds(lambda: dst.copy_(src), 100)


def gloo(size: int) -> float:
    data = torch.zeros(size // 4, device="cuda")
    dist.barrier()
    return microseconds(lambda: dist.all_reduce(data), max(2, min(100, (64 << 20) // size)))


def tutti(program: str, *arguments: str) -> Any:
    output = subprocess.run(
        [program, "bench", *arguments, "--device", "cuda:0", "--json"], check=True, stdout=subprocess.PIPE
    )
    return json.loads(output.stdout)


def between_hosts(program: str, device: str, *flags: str) -> float:
    """Times an AllReduce of 256 MiB on two pretend hosts of two ranks, which loopback TCP joins."""
    on_its_host = ["sh", "-c", 'TUTTI_HOST_ID=$((TUTTI_RANK / 2)) exec "$@"', "sh"]
    bench = [program, "bench", "allreduce", "--sizes", "256M", "--duration", "1s", "--device", device, "--json"]
    output = subprocess.run(
        [program, "run", "-n", "4", *on_its_host, *bench, *flags], check=True, stdout=subprocess.PIPE
    )
    text = "".join(line.removeprefix("[0]") for line in output.stdout.decode().splitlines())
    return float(json.loads(text)["results"][0]["microseconds"])


def race(rank: int, program: str, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    times: dict[str, list[list[float]]] = defaultdict(list)
    for _ in range(TURNS):
        times["Gloo"].append([gloo(size) for size in SIZES.values()])
        if rank == 0:
            times["one copy"].append([copy(size) for size in SIZES.values()])
            results = tutti(program, "allreduce", "--sizes", ",".join(map(str, SIZES.values())))["results"]
            times["tutti"].append([result["microseconds"] for result in results])
            times["blocks"].append(
                [tutti(program, "transfer", "--in-flight", depth)["microseconds"] for depth in ("1", "8")]
            )
            times["hosts"].append([between_hosts(program, device) for device in ("cuda:0", "cpu")])
            times["quantised"].append([between_hosts(program, "cuda:0", "--quantized", bits) for bits in WIDTHS])
        dist.barrier()
    if rank == 0:
        report(
            {name: [statistics.median(column) for column in zip(*turns, strict=True)] for name, turns in times.items()}
        )
    dist.destroy_process_group()


def report(times: dict[str, list[float]]) -> None:
    def row(label: str, cells: list[float], digits: int) -> None:
        print("|", " | ".join([label, *(f"{cell:.{digits}f}" for cell in cells)]), "|")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| µs |", " | ".join(SIZES), "|\n| --- |" + " ---: |" * len(SIZES))
    for name in ("tutti", "Gloo", "one copy"):
        row(name, times[name], 1)
    row("Gloo over tutti", [a / b for a, b in zip(times["Gloo"], times["tutti"], strict=True)], 0)
    row("tutti over two copies", [a / b / 2 for a, b in zip(times["tutti"], times["one copy"], strict=True)], 2)
    plain = times["one copy"][list(SIZES).index("256 MiB")]
    for depth, took in zip((1, 8), times["blocks"], strict=True):
        print(
            f"\n16,384 shuffled blocks of 16 KiB, {depth} in flight: {took:.0f} µs each,",
            f"{plain / took:.0%} of a copy's speed",
            end="",
        )
    on_gpu, on_host = times["hosts"]
    print(
        f"\n256 MiB on 2 hosts of 2 ranks: {on_gpu / 1000:.0f} ms in device memory and {on_host / 1000:.0f} ms",
        f"in host memory, a ratio of {on_gpu / on_host:.2f}",
    )
    for bits, took in zip(WIDTHS, times["quantised"], strict=True):
        print(f"quantised to {bits} bits: {took / 1000:.0f} ms in device memory, {on_gpu / took:.2f} times as fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(race, args=(sys.argv[1], f"{directory}/store"), nprocs=2)
