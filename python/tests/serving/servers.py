"""vLLM's servers as processes, and the two calls that a proxy makes for a request."""

import contextlib
import http.client
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300
BLOCK = 32

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["preload"])

SMALL = [
    *("--dtype", "float32", "--max-model-len", "512", "--max-num-seqs", "8", "--max-num-batched-tokens", "128"),
    *("--block-size", str(BLOCK), "--kv-cache-memory-bytes", str(256 << 20)),
    *("--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}'),
]
TOKENS_ONLY = ["--skip-tokenizer-init", "--return-tokens-as-token-ids"]

# The kernel gives these ports to nobody, so one stays free while its server starts or restarts.
_PORTS = iter(range(random.randrange(10_000, 30_000), 32_000))


def free_ports(count=1):
    """Returns the first of some consecutive ports that nothing uses."""
    while True:
        ports = [next(_PORTS) for _ in range(count)]
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            return ports[0]


def until(what, holds):
    """Polls for what no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.05)


class Failed(Exception):
    """A server answered with an error."""


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        return connection

    def call(self, path, body=None):
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise Failed(f"{response.status}: {text}")
        return text

    def is_up(self):
        try:
            self.call("/health")
        except (OSError, Failed):
            return False
        return True

    def complete(self, prompt, params=None, tokens=8):
        return json.loads(self.call("/v1/completions", completion(prompt, params, tokens)))

    def prefill(self, prompt, tokens=1):
        """Returns the kv_transfer_params for the decode server."""
        return self.complete(prompt, TO_PREFILL, tokens)["kv_transfer_params"]

    def answer(self, prompt, params=None):
        return Answer(self.complete(prompt, params))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics"))
        samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None, "remote_block_ids": None}


def completion(prompt, params, tokens):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
    return body | {"return_token_ids": True, "kv_transfer_params": params}


class Answer:
    """Equal answers also have the same probabilities, which one wrong key changes long before it changes the text."""

    def __init__(self, response):
        choice = response["choices"][0]
        self.text, self.tokens, self.logprobs = (
            choice["text"],
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
        )

    def __eq__(self, other):
        close = all(abs(ours - theirs) < 5e-4 for ours, theirs in zip(self.logprobs, other.logprobs, strict=True))
        return (self.text, self.tokens) == (other.text, other.tokens) and close

    def __repr__(self):
        return f"{self.text!r} {self.tokens} {self.logprobs}"


def _serve(arguments, environment, log):
    os.setsid()
    os.environ |= environment
    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    sys.argv = ["vllm", "serve", *arguments]
    multiprocessing.set_start_method("fork", force=True)
    from vllm.entrypoints.cli.main import main

    main()


class Server(Client):
    """After a restart it has the same address."""

    def __init__(self, log, model, role=None, *more, policy="fail", extra=None, environment=None, multi=False):
        super().__init__(free_ports())
        self.log, self.environment = log, environment or {}
        self.arguments = [str(model), "--host", "127.0.0.1", "--port", str(self.port), *SMALL, *map(str, more)]
        if not Path(model, "vocab.json").exists():
            self.arguments += TOKENS_ONLY
        if role:
            config = {"kv_connector": "TuttiConnector", "kv_connector_module_path": "tutti.vllm", "kv_role": role}
            config |= {"engine_id": role, "kv_load_failure_policy": policy, "kv_connector_extra_config": extra or {}}
            if multi:
                children = {"connectors": [config]}
                config = {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": children}
            self.arguments += ["--kv-transfer-config", json.dumps(config)]
        self.start()

    def start(self):
        self.process = _FORKS.Process(target=_serve, args=(self.arguments, self.environment, self.log))
        self.process.start()

    def ready(self):
        until("the server is up", lambda: self.is_up() or not self.process.is_alive())
        assert self.process.is_alive(), self.log.read_text()[-6000:]
        return self

    def signal(self, number):
        """Signals the server and the engine and workers that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.signal(signal.SIGKILL)
        self.process.join()

    def await_free_blocks(self):
        until(
            "all blocks are free", lambda: not self.metric("tutti_held_requests") + self.metric("kv_cache_usage_perc")
        )
