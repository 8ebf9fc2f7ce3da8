"""vLLM's CPU platform, with this plugin's kernels."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import kernels


class PortableCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # For this one vLLM uses neither Triton nor its own collectives.

    @classmethod
    def import_kernels(cls):
        kernels.register()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # vLLM's choices serve its binding of threads, and each costs a process that imports everything again.
        vllm_config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        vllm_config.compilation_config.custom_ops = ["none"]
