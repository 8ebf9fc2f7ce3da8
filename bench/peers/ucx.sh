#!/usr/bin/env bash
# Runs ucx_perftest between two processes on loopback, and reports as "tutti bench transfer" does.
# It moves one buffer that stays in the cache, so its figure is no baseline for shuffled blocks.
#
#   ucx.sh PROGRAM TEST BLOCK BLOCKS
set -euo pipefail
program=$1 port=$((20000 + $$ % 10000))
"$program" -p "$port" >/dev/null &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT
for _ in {1..500}; do
	[[ -n $(ss -Hltn "sport = $port") ]] && break
	sleep 0.01
done
# The sixth column is the overall bandwidth, in MiB/s.
"$program" 127.0.0.1 -p "$port" -t "$2" -s "$3" -n "$4" -w 1000 -O 32 -f -v |
	awk -F, '$1 + 0 > 0 { rate = $6 } END { printf "{\"bytes_per_second\": %.0f}\n", rate * 1048576 }'
