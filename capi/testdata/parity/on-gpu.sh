#!/usr/bin/env bash
# Runs the scenarios on a GPU, against NVIDIA's library and against tutti, and prints a line for each. It needs nvcc.
#
#   on-gpu.sh NVIDIA_PREFIX TUTTI_LIBRARY [PATTERN]
#
# NVIDIA_PREFIX has include/nccl.h and lib/libnccl.so.2. PATTERN chooses among lines such as "nvidia windows_can_be_registered".
set -euo pipefail
(($# >= 2)) || { sed -n '2,6s/^# \?//p' "$0" >&2 && exit 2; }
theirs=$(realpath "$1") ours=$(realpath "$2") pattern=${3:-}
cd "$(dirname "$0")"
built=$(mktemp -d)
trap 'rm -r "$built"' EXIT
nvcc -o "$built/parity" ./*.c memory/gpu.c ../scenario.c -I"$theirs/include" -L"$theirs/lib" -l:libnccl.so.2 -Xlinker -rpath="$theirs/lib"

play() {
	local way=$1 scenario=$2 variables output status=0 verdict
	case $way in
	nvidia) variables=(PARITY_SEPARATE_HOSTS=1) ;;
	tutti) variables=(LD_PRELOAD="$ours") ;;
	tutti-hosts) variables=(LD_PRELOAD="$ours" PARITY_SEPARATE_HOSTS=1) ;;
	esac
	output=$(timeout 30 env "${variables[@]}" "$built/parity" "$scenario" 2>&1) || status=$?
	case $status in
	0) verdict=ok ;;
	77) verdict=skipped ;;
	124) verdict=TIMEOUT ;;
	*) verdict=FAILED ;;
	esac
	printf '%-7s %-11s %s (%d s) %s\n' "$verdict" "$way" "$scenario" "$SECONDS" "${output//$'\n'/ | }"
	((status == 0 || status == 77))
}
export -f play
export built ours NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0

for way in nvidia tutti tutti-hosts; do
	"$built/parity" | sed "s/^/$way /"
done | grep -E -- "$pattern" >"$built/chosen"
failed=0
sed '/ alone_/d' "$built/chosen" | xargs -r -L 1 -P 6 bash -c 'play "$@"' play || failed=1
sed '/ alone_/!d' "$built/chosen" | xargs -r -L 1 bash -c 'play "$@"' play || failed=1
exit $failed
