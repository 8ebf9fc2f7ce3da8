#!/usr/bin/env bash
# Checks the CUDA back end on a real GPU. That machine needs the CUDA toolkit and PyTorch, but not Go.
#
#   check.sh build                                      makes the programs, in build/cuda
#   check.sh [test|sanitize|hidden|nccl|python|bench]…  runs those steps, or all
set -euo pipefail
cd "$(dirname "$0")/.."
programs=build/cuda
native=$programs/python/tutti/lib
export TUTTI_IFACE=lo GLOO_SOCKET_IFNAME=lo

step() {
	case $1 in
	build)
		CGO_ENABLED=0 go test -c -ldflags=-s -o $programs/tests ./cuda
		python3 -m pip install --quiet --upgrade --target $programs/python .
		make -s lib && cp build/lib/libnccl.so.2 $native
		;;
	test) # all operations with 2, 3 and 4 processes, two hosts, a kill, a stop, and transfers
		$native/tutti doctor --require-gpu
		$programs/tests -test.v -test.run OnAGPU -test.timeout 8m
		$native/tutti bench alltoall -n 3 --device cuda --type bfloat16
		;;
	sanitize) # each process under its own, since it does not follow Go's children
		$programs/tests -wrapper 'compute-sanitizer --error-exitcode 1' -test.v -test.short -test.run OnAGPU -test.timeout 8m
		;;
	hidden)
		CUDA_VISIBLE_DEVICES='' $native/tutti doctor --json | grep -o '"reason":"device_unavailable"'
		;;
	nccl) # programs for NVIDIA's library, which is the one that came with PyTorch
		theirs=$(python3 -c 'import nvidia.nccl as n; print(n.__path__[0])') ours=$PWD/$native/libnccl.so.2 built=$(mktemp -d)
		nvcc -arch=native -o "$built/streams" capi/testdata/gpu/streams.cu -I"$theirs/include" -L"$theirs/lib" -l:libnccl.so.2 -Xlinker -rpath="$theirs/lib"
		for ranks in 2 4; do
			LD_PRELOAD=$ours "$built/streams" $ranks
			LD_PRELOAD=$ours python3 -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node $ranks capi/testdata/gpu/ddp.py
		done
		;;
	python) # the package's tests, on CUDA tensors
		PATH=$PWD/$native:$PATH PYTHONPATH=$PWD/$programs/python python3 -m pytest -q -p no:cacheprovider python/tests --device cuda
		;;
	bench) python3 bench/gpu.py $native/tutti ;;
	*) sed -n '2,5s/^# \?//p' "$0" >&2 && exit 2 ;;
	esac
}

(($#)) || set -- test sanitize hidden nccl python bench
for name; do
	echo "== $name"
	step "$name"
done
