"""Does once what would otherwise take each server many seconds."""

import gc
import importlib

from vllm.plugins import load_general_plugins

for name in (
    *(f"entrypoints.cli.{command}" for command in ("main", "serve", "benchmark.main", "openai", "run_batch", "launch")),
    "model_executor.layers.quantization.online.base",
    "v1.engine.core",
    "v1.worker.cpu_worker",
    "v1.worker.cpu.standalone_model_runner",
):
    importlib.import_module(f"vllm.{name}")
importlib.import_module("tutti.vllm")
load_general_plugins()

gc.freeze()  # A collection in a forked process would copy every page.
