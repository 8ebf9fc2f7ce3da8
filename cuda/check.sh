#!/usr/bin/env bash
# Checks the CUDA back end on a real GPU. That machine needs compute-sanitizer and PyTorch, but not Go.
#
#   check.sh build                          makes the programs, in build/cuda
#   check.sh [test|sanitize|hidden|bench]…  runs those steps, or all
set -euo pipefail
cd "$(dirname "$0")/.."
programs=build/cuda
export TUTTI_IFACE=lo GLOO_SOCKET_IFNAME=lo

step() {
	case $1 in
	build)
		CGO_ENABLED=0 go build -ldflags=-s -o $programs/tutti ./cmd/tutti
		CGO_ENABLED=0 go test -c -ldflags=-s -o $programs/tests ./cuda
		;;
	test) # all operations with 2, 3 and 4 processes, two hosts, a kill, a stop, and transfers
		$programs/tutti doctor --require-gpu
		$programs/tests -test.v -test.run OnAGPU -test.timeout 8m
		$programs/tutti bench alltoall -n 3 --device cuda --type bfloat16
		;;
	sanitize) # each process under its own, since it does not follow Go's children
		$programs/tests -wrapper 'compute-sanitizer --error-exitcode 1' -test.v -test.short -test.run OnAGPU -test.timeout 8m
		;;
	hidden)
		CUDA_VISIBLE_DEVICES='' $programs/tutti doctor --json | grep -o '"reason":"device_unavailable"'
		;;
	bench) python3 bench/gpu.py $programs/tutti ;;
	*) sed -n '2,5s/^# \?//p' "$0" >&2 && exit 2 ;;
	esac
}

(($#)) || set -- test sanitize hidden bench
for name; do
	echo "== $name"
	step "$name"
done
