#!/usr/bin/env bash
# Runs a command on the kernel's real verbs stack, without an adapter: Soft-RoCE in QEMU.
#
#   guest.sh fetch                    once, as root on Debian for amd64: gets a kernel and what else is needed
#   guest.sh run COMMAND [PROGRAM...] boots a guest that has the programs in its PATH, and exits as the command does
#
# The guest has no network but two rails. Rail N is a veth pair, ethNa and ethNb, with the devices rxeNa and rxeNb.
set -euo pipefail
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tutti-guest

fetch() {
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		qemu-system-x86 busybox-static cpio kmod iproute2 libibverbs-dev ibverbs-providers perftest >/dev/null
	[[ -f $cache/vmlinuz ]] && return
	local work=$1 kernel
	kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
	(cd "$work" && apt-get download -qq "$kernel" 2>/dev/null && dpkg -x ./*.deb .)
	mkdir -p "$cache/modules"
	local order=0 module
	# Without crc32_generic, adding a device reports a missing file.
	for module in crc32_generic ib_core ib_uverbs udp_tunnel ip6_udp_tunnel rdma_rxe veth; do
		cp "$(find "$work" -name "$module.ko*")" "$cache/modules/$((order++))-$module.ko"
	done
	cp "$work"/boot/vmlinuz-* "$cache/vmlinuz"
}

# add copies a program or a library into the guest's tree, with the libraries that it needs.
add() {
	local root=$1 file=$2 to=$3 library
	install -D "$file" "$root/$to"
	for library in $(ldd "$file" 2>/dev/null | grep -o '/[^ ]*' || true); do
		install -D "$library" "$root/$library"
	done
}

run() {
	local work=$1 command=$2 root=$1/root libs=/usr/lib/x86_64-linux-gnu file
	shift 2
	mkdir -p "$root"/{proc,sys,dev,tmp,etc/libibverbs.d}
	cp -r "$cache/modules" "$root"
	add "$root" /bin/busybox bin/busybox
	for file in "$(command -v ip)" "$(command -v rdma)" "$(command -v ib_write_bw)" "$@"; do
		add "$root" "$file" "sbin/${file##*/}"
	done
	for file in "$libs"/{libibverbs.so.1,libdl.so.2,libpthread.so.0} "$libs"/libibverbs/librxe-*.so; do
		add "$root" "$file" "$file"
	done
	echo 'driver rxe' >"$root/etc/libibverbs.d/rxe.driver"
	echo "$command" >"$root/command"
	cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/sbin:/bin TUTTI_IFACE=lo
mount -t proc none /proc && mount -t sysfs none /sys && mount -t devtmpfs none /dev
for module in /modules/*; do insmod "$module"; done
/sbin/ip link set lo up
# Soft-RoCE works only in the first network namespace, so both ends of a rail are local.
sysctl -q -w net.ipv4.conf.all.accept_local=1
for n in 0 1; do
	/sbin/ip link add eth${n}a mtu 9000 type veth peer name eth${n}b mtu 9000
	for end in a:1 b:2; do
		/sbin/ip address add 10.0.$n.${end#*:}/24 dev eth$n${end%:*}
		/sbin/ip link set eth$n${end%:*} up
	done
	for end in a b; do rdma link add rxe$n$end type rxe netdev eth$n$end; done
done
stty -F /dev/ttyS1 -onlcr
sh /command >/dev/ttyS1 2>&1
echo $? >/dev/ttyS2
sleep 0.2
poweroff -f
INIT
	chmod +x "$root/init"
	(cd "$root" && find . | cpio --quiet --create --format newc) >"$work/initramfs"
	timeout "${GUEST_LIMIT:-560}" qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 1024 -nic none -nodefaults -display none -no-reboot \
		-kernel "$cache/vmlinuz" -initrd "$work/initramfs" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
		-serial "file:$work/console" -serial stdio -serial "file:$work/code" </dev/null || true
	if [[ ! -s $work/code ]]; then
		echo 'the guest did not finish:' && tail -n 40 "$work/console"
		return 1
	fi
	return "$(tr -dc 0-9 <"$work/code")"
}

case ${1:-}:$# in
fetch:1 | run:[2-9])
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	"$1" "$work" "${@:2}"
	;;
*) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
