#!/usr/bin/env bash
# Checks the CUDA back end on a real GPU. That machine needs the CUDA toolkit and PyTorch, but not Go.
#
#   check.sh build                   makes the programs, in build/cuda; PYTHON_WITH_TORCH may name that machine's PyTorch
#   check.sh [STEP]…                 runs those steps, or all: test sanitize hidden nccl parity endings training python graphs memory bench llama trainer kvcache
set -euo pipefail
cd "$(dirname "$0")/.."
programs=build/cuda
native=$programs/python/tutti/lib
ours=$PWD/$native/libnccl.so.2
export TUTTI_IFACE=lo GLOO_SOCKET_IFNAME=lo NCCL_CONF_FILE=/dev/null

# NVIDIA's library is the one that came with PyTorch.
theirs() { python3 -c 'import nvidia.nccl as n; print(n.__path__[0])'; }

# for_nccl builds some sources for NVIDIA's library, and prints the program's path.
for_nccl() {
	local prefix program
	prefix=$(theirs) program=$(mktemp -d)/program
	nvcc -arch=native -o "$program" "$@" -I"$prefix/include" -L"$prefix/lib" -l:libnccl.so.2 -Xlinker -rpath="$prefix/lib" && echo "$program"
}

# with_each_back_end runs a PyTorch program that takes a back end's name, first with tutti preloaded as NCCL.
with_each_back_end() {
	LD_PRELOAD=$ours python3 "$1" nccl "${@:2}"
	PYTHONPATH=$PWD/$programs/python python3 "$1" tutti "${@:2}"
}

step() {
	case $1 in
	build)
		CGO_ENABLED=0 go test -c -ldflags=-s -o $programs/tests ./cuda
		"${PYTHON_WITH_TORCH:-python3}" -m pip install --quiet --upgrade --target $programs/python .
		make -s lib && cp build/lib/libnccl.so.2 $native
		;;
	test) # all operations with 2, 3 and 4 processes, two hosts, graphs, a kill, a stop, and transfers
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
	nccl) # programs for NVIDIA's library
		program=$(for_nccl capi/testdata/gpu/streams.cu)
		for ranks in 2 4; do
			LD_PRELOAD=$ours "$program" $ranks
			LD_PRELOAD=$ours python3 -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node $ranks capi/testdata/gpu/ddp.py
		done
		;;
	parity) capi/testdata/parity/on-gpu.sh "$(theirs)" "$ours" ;;
	endings) # held streams, a lack of memory, and resets
		program=$(for_nccl capi/testdata/gpu/endings.c capi/testdata/scenario.c)
		for scenario in $("$program"); do
			echo "$scenario"
			LD_PRELOAD=$ours timeout 30 "$program" "$scenario"
		done
		;;
	training) # DDP and FSDP2 under kills, stops and a full GPU, in PyTorch's default mode of error handling and in torchrun's
		LD_PRELOAD=$ours python3 capi/testdata/gpu/failures.py
		LD_PRELOAD=$ours TORCH_NCCL_ASYNC_ERROR_HANDLING=1 python3 capi/testdata/gpu/failures.py --seed 1
		;;
	python) # the package's tests, on CUDA tensors
		PATH=$PWD/$native:$PATH PYTHONPATH=$PWD/$programs/python python3 -m pytest -q -p no:cacheprovider python/tests --ignore python/tests/serving --device cuda
		;;
	graphs) # long runs of replays and a death in one, preloaded and through the back end
		with_each_back_end capi/testdata/gpu/graphs.py
		with_each_back_end capi/testdata/gpu/graphs.py --two-hosts --replays 100
		TUTTI_SEPARATE_GPUS=on with_each_back_end capi/testdata/gpu/graphs.py --replays 50
		with_each_back_end capi/testdata/gpu/graphs.py --kill --replays 10
		;;
	memory) with_each_back_end capi/testdata/gpu/memory.py ;;
	bench)
		python3 bench/gpu.py $native/tutti
		$programs/tests -test.run '^$' -test.bench OnAGPU -test.benchtime 20x
		;;
	llama) PYTHONPATH=$PWD/$programs/python python3 bench/llama.py "$ours" ;;
	kvcache) PYTHONPATH=$PWD/$programs/python python3 bench/kvcache.py --device cuda ;;
	trainer)
		PYTHONPATH=$PWD/$programs/python python3 bench/trainer.py --kills 5
		PYTHONPATH=$PWD/$programs/python python3 bench/trainer.py step recovery --hosts
		;;
	*) sed -n '2,5s/^# \?//p' "$0" >&2 && exit 2 ;;
	esac
}

(($#)) || set -- test sanitize hidden nccl parity endings training python graphs memory bench llama trainer kvcache
for name; do
	echo "== $name"
	step "$name"
done
