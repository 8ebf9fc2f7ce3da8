"""These tests run vLLM's own servers, on the platform in plugin/. Each is forked from preload.py."""

import functools
import os
import sys
from pathlib import Path

import models
import pytest
from servers import Server

PLUGIN = str(Path(__file__).with_name("plugin"))


@pytest.fixture(autouse=True, scope="session")
def adapter():
    """The connector needs no adapter for PyTorch."""


@pytest.fixture(autouse=True, scope="session")
def loopback(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith(("TUTTI_", "NCCL_", "VLLM_"))]:
        del os.environ[name]
    sys.path.append(PLUGIN)
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [PLUGIN, os.environ.get("PYTHONPATH")])),
        "TUTTI_SECRET": "for tests",
        "TUTTI_IFACE": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm")),
    }


@pytest.fixture(scope="session")
def distilgpt2():
    from huggingface_hub import snapshot_download

    return snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def model(kind="plain"):
        models.save_tiny(kind, directory := tmp_path_factory.mktemp(kind))
        return directory

    return model


@pytest.fixture
def serve(tmp_path):
    """Starts a server, and does not wait for it."""
    servers = []

    def start(*arguments, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}.log", *arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        print(server.log.read_text()[-6000:])
