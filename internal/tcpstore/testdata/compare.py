"""Makes the same calls on PyTorch's own server and on the one at a port, and compares each answer.

Usage: compare.py PORT
"""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

PATIENT = timedelta(seconds=60)
BRIEF = timedelta(milliseconds=5)
SEED = 1


def connect(port):
    return dist.TCPStore("127.0.0.1", port, world_size=2, timeout=PATIENT)


def outcome(store, method, *arguments):
    try:
        result = getattr(store, method)(*arguments)
    except dist.DistNetworkError:
        return "the connection was closed"
    except dist.DistError as error:
        return type(error).__name__
    return sorted(result) if method == "list_keys" else result


def edge_cases():
    yield ("num_keys",)
    yield "compare_set", "absent", "old", "new"
    yield "check", ["absent"]
    yield "wait", ["absent"], BRIEF
    yield "set", "", ""
    yield "get", ""
    yield "compare_set", "", "", "filled"
    yield "append", "appended", ""
    yield "wait", ["appended", "appended", ""]
    yield "wait", ["appended", "absent", "absent"], BRIEF
    yield "wait", []
    yield "multi_set", [], []
    yield "multi_get", []
    for number in " \t+12 apples", "-0", "007", str(2**63 - 1):
        yield "set", "number", number
        yield "add", "number", 1
        yield "get", "number"
    yield "queue_push", "queue", "value"
    yield "wait", ["queue"]
    yield "delete_key", "queue"
    yield "queue_pop", "queue"
    yield "queue_pop", "queue", False
    yield "set", "k" * (8192 - 1), random.Random(SEED).randbytes(8 << 20)  # The client puts a slash before each key.
    yield "multi_get", ["k" * (8192 - 1)] * 3
    many = [f"many/{i}" for i in range(5000)]
    yield "multi_set", many, [key[::-1] for key in many]
    yield "multi_get", many
    yield ("list_keys",)
    if hasattr(dist.TCPStore, "barrier"):  # PyTorch 2.11 lacks it.
        yield "barrier", "alone", 1
        yield "barrier", "pair", 2, BRIEF
        yield "get", "pair"
        yield "barrier", "pair", 2
        yield "barrier", "pair", 2
        yield "get", "pair"


def random_calls():
    rng = random.Random(SEED)
    for _ in range(3000):
        key, other = rng.choices("abcd", k=2)
        value, second = rng.choices(["", "1", "2", "x\0y"], k=2)
        yield rng.choice(
            [
                ("set", key, value),
                ("append", key, value),
                ("multi_set", [key, other], [value, second]),
                ("compare_set", key, value, second),
                ("add", "counter " + key, rng.randrange(-9, 9)),
                ("delete_key", key),
                ("delete_key", "counter " + key),
                ("check", [key, other]),
                ("num_keys",),
                ("queue_push", key, value),
                ("queue_pop", key, False),
                ("queue_len", key),
            ]
        )


def refused_calls():
    yield "add", "", 1
    yield "add", "appended", 1
    yield "check", ["k" * 8192]
    yield "compare_set", "large", "", bytes((8 << 20) + 1)


def transcript(port):
    store = connect(port)
    for call in [*edge_cases(), *random_calls()]:
        yield call, outcome(store, *call)
    for call in refused_calls():
        yield call, outcome(connect(port), *call)
    yield "a clone", store.clone().multi_get(["", "number"])

    # Each result is the same whether the thread's call or the write comes first.
    other = connect(port)
    writes = [("set", "1"), ("append", "2"), ("add", 3), ("compare_set", "", "4")]
    with ThreadPoolExecutor(1) as thread:
        for method, *arguments in writes:
            got = thread.submit(other.get, "by " + method)
            getattr(store, method)("by " + method, *arguments)
            yield f"a get beside {method}", got.result()
        got = thread.submit(other.queue_pop, "work")
        store.queue_push("work", "item")
        yield "a pop beside a push", got.result()
        if hasattr(store, "barrier"):
            got = thread.submit(other.barrier, "both", 2)
            store.barrier("both", 2)
            yield "a barrier", (got.result(), store.get("both"))


listener = socket.create_server(("127.0.0.1", 0))
own_port = listener.getsockname()[1]
server = dist.TCPStore("127.0.0.1", own_port, is_master=True, master_listen_fd=listener.detach())
count = 0
for (call, want), (_, got) in zip(transcript(own_port), transcript(int(sys.argv[1])), strict=True):
    assert got == want, f"call {count}, {call!r:.200}: got {got!r:.200}, want {want!r:.200}"
    count += 1
print(count, "answers are the same")
