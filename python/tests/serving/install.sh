#!/usr/bin/env bash
# Makes an environment in which vLLM's wheel serves on the CPU, with the plugin beside this file.
# It adds vLLM to a Python that has PyTorch and pytest, and leaves out the gigabytes that only a GPU needs.
#
#   install.sh PYTHON DIRECTORY
set -euo pipefail
"$1" -m venv --system-site-packages "$2"
pip=("$2/bin/python" -m pip install --quiet --no-cache-dir --no-warn-conflicts)
"${pip[@]}" --no-deps vllm==0.36.0
"$2/bin/python" -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' | grep -v 'extra ==' >"$2/needs"
gpu='torch|nvidia|flashinfer|tilelang|quack|humming|tokenspeed|PyNv|nvtx|numba|fastsafetensors|instanttensor'
"${pip[@]}" -r <(grep -Ev "^($gpu|xgrammar)" "$2/needs")
"${pip[@]}" --no-deps -r <(grep ^xgrammar "$2/needs") # It would bring Triton.
