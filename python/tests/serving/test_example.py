import subprocess
import sys
from pathlib import Path

import models
from servers import SMALL, TOKENS_ONLY, Client, free_ports

EXAMPLE = Path(__file__).parents[3] / "examples/python/serve_vllm.py"


def test_the_example_serves_through_both_servers(tiny):
    port = free_ports(3)
    command = [sys.executable, EXAMPLE, tiny(), "--port", str(port), *SMALL, *TOKENS_ONLY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        try:
            assert any(line.startswith("The proxy serves") for line in example.stdout)
            proxy, prefill, decode = (Client(port + offset) for offset in range(3))
            assert proxy.answer(prompt := models.tokens(90)) == prefill.answer(prompt)
            assert decode.metric("tutti_loaded_blocks_total") == 3
        finally:
            example.terminate()
    assert example.returncode == 0
