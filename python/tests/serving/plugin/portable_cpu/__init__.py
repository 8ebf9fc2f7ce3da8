"""A platform plugin with which vLLM's own wheel serves on any CPU. Put its parent directory on PYTHONPATH.

That wheel has kernels only for CUDA, and a build for x86 CPUs needs a Triton that no registry has. So this plugin
gives vLLM's CPU back end the few kernels that greedy decoding needs, in plain PyTorch. The server, the scheduler, the
model runner, the models and the cache's layout are all vLLM's.
"""


def platform_name():
    return "portable_cpu.platform.PortableCpuPlatform"
