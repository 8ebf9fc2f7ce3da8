"""Either server is killed under load. KILLS says how often, SEED varies the load, and MODEL may be distilgpt2."""

import collections
import contextlib
import http.client
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import models
from servers import TO_PREFILL, Failed, completion, free_ports, until

KILLS, SEED = int(os.environ.get("KILLS", 3)), int(os.environ.get("SEED", 0))


def test_no_answer_is_wrong_and_no_block_is_lost(serve, tiny, request):
    real = os.environ.get("MODEL") == "distilgpt2"
    model = request.getfixturevalue("distilgpt2") if real else tiny()
    prompts = models.texts(40) if real else models.token_lists(40)

    def server(role):
        """Its agents have the same ports after each restart. Its cache is so small that blocks are soon reused."""
        first = free_ports(8)
        ports = {"TUTTI_PORT_RANGE": f"{first}-{first + 7}"}
        return serve(model, role, "--num-gpu-blocks-override", 40, environment=ports, extra={"kv_lease_duration": 2})

    prefill, decode = server("kv_producer"), server("kv_consumer")
    with ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(prefill.ready().answer, prompts))
    decode.ready()
    outcomes, wrong, stop = collections.Counter(), [], threading.Event()

    delayed = collections.deque((index, prefill.prefill(prompts[index])) for index in range(2))

    def abort(server, body, draw):
        with contextlib.closing(server.send("/v1/completions", body)):
            time.sleep(draw.expovariate(1 / 0.03))
        outcomes["aborted"] += 1

    def ask(draw):
        index, fate = draw.randrange(len(prompts)), draw.random()
        if fate < 0.1:
            return abort(prefill, completion(prompts[index], TO_PREFILL, 1), draw)
        params = prefill.prefill(prompts[index])
        if fate < 0.3:
            return abort(decode, completion(prompts[index], params, 8), draw)
        if fate < 0.5:  # The ticket is delayed, perhaps past a restart, or past the end of its lease.
            delayed.append((index, params))
            index, params = delayed.popleft()
        answer = decode.answer(prompts[index], params)
        outcomes["answered"] += 1
        if answer != expected[index]:
            wrong.append((prompts[index], answer, expected[index]))

    def client(seed):
        draw = random.Random(f"{SEED} {seed}")
        while not stop.is_set():
            try:
                ask(draw)
            except Failed:
                outcomes["failed"] += 1
            except (OSError, http.client.HTTPException):
                until("both are up", lambda: stop.wait(0.2) or prefill.is_up() and decode.is_up())

    draw = random.Random(SEED)
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, seed) for seed in range(8)]
        try:
            for victim, other in [(prefill, decode)] * KILLS + [(decode, prefill)] * KILLS + [(None, None)]:
                enough = outcomes["answered"] + draw.randint(8, 20)
                until("answers come", lambda n=enough: outcomes["answered"] >= n or any(c.done() for c in clients))
                if victim:
                    victim.kill()
                    victim.start()
                    victim.ready()
                    assert other.is_up(), "the other server has crashed"
        finally:
            stop.set()
        for each in clients:
            each.result()

    print(outcomes)
    assert not wrong and outcomes["aborted"]
    for each in prefill, decode:
        each.await_free_blocks()
        assert "fatal error" not in each.log.read_text()
