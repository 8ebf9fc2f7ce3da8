"""A prefill worker pushes the KV-cache pages of one request to a decode worker. A pipe stands in for a serving system.

python examples/python/kv_transfer.py
"""

import multiprocessing
import secrets
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray
from tutti import transfer

LAYOUT = transfer.Layout(layers=32, blocks=64, block_size=64 << 10)


def new_cache() -> NDArray[np.float16]:
    memory = transfer.alloc(LAYOUT.layers * LAYOUT.blocks * LAYOUT.block_size)
    return np.frombuffer(memory, np.float16).reshape(LAYOUT.layers, LAYOUT.blocks, -1)


def prefill(secret: str, requests: Connection) -> None:
    with transfer.Agent("127.0.0.1:0", secret) as agent:
        cache = new_cache()
        region = agent.register("kv", cache, layout=LAYOUT)
        handle, pages = requests.recv()
        cache[:, :3] = np.array([1, 2, 3])[:, None]
        agent.link(handle.peer, timeout=60)
        agent.push(handle, region, transfer.Blocks(dst=pages, src=[0, 1, 2]), note=b"request 1", timeout=60).wait()


def decode(secret: str, requests: Connection) -> None:
    with transfer.Agent("127.0.0.1:0", secret) as agent:
        cache = new_cache()
        region = agent.register("kv", cache, layout=LAYOUT)
        pages = [40, 7, 19]
        with region.grant("writable", pages) as grant:  # after this block, no late write can reach the pages
            requests.send((grant.handle, pages))
            while (event := agent.next_event(timeout=60)) and event.kind == "linked":
                pass
        print(event and event.note.decode(), "has", cache[-1, pages, -1])
        agent.next_event(timeout=60)  # the prefill worker leaves


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    secret = secrets.token_hex()
    worker = multiprocessing.Process(target=prefill, args=(secret, theirs))
    worker.start()
    decode(secret, ours)
    worker.join()
