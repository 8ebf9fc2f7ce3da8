package verbstest

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// protectionDomain is an ibv_pd.
type protectionDomain struct {
	handle
	c       cPD
	context *deviceContext
	users   int
}

// memoryRegion is an ibv_mr. Its keys differ from each other, and from all other keys in the fabric.
type memoryRegion struct {
	handle
	c      cMR
	pd     *protectionDomain
	access uint32

	iova   uintptr    // the address by which work requests name its first byte
	start  uintptr    // where that byte is, in the process or on the GPU
	length uintptr    // in bytes
	gpu    *gpuMemory // nil for host memory
}

func (h *Host) forkStatus(arguments) (uintptr, syscall.Errno) {
	switch {
	case !h.lacksCopyOnFork:
		return forkUnneeded, 0
	case h.forkInitialized:
		return forkEnabled, 0
	}
	return forkDisabled, 0
}

func (h *Host) forkInit(arguments) (uintptr, syscall.Errno) {
	if h.lacksCopyOnFork && !h.forkInitialized && h.hasRegistered {
		return 0, syscall.EINVAL
	}
	h.forkInitialized = true
	return 0, 0
}

func (c *deviceContext) allocPD(arguments) (uintptr, syscall.Errno) {
	if c.device.dead {
		return 0, syscall.EIO
	}
	pd := &protectionDomain{context: c, c: cPD{context: addressOf(&c.c)}}
	c.children++
	c.host.open.PDs++
	return c.host.publish(pd, addressOf(&pd.c)), 0
}

func (pd *protectionDomain) dealloc(arguments) (uintptr, syscall.Errno) {
	if pd.users > 0 {
		return 0, syscall.EBUSY
	}
	pd.destroyed = true
	pd.context.children--
	pd.host.open.PDs--
	return 0, 0
}

// register is ibv_reg_mr. It ignores the optional access flags, because only ibv_reg_mr_iova2 promises to pass them on.
func (pd *protectionDomain) register(args arguments) (uintptr, syscall.Errno) {
	address, length, access := args[0], args[1], args[2]
	return pd.registerIOVA(arguments{address, length, address, access &^ accessOptional})
}

func (pd *protectionDomain) registerIOVA(args arguments) (uintptr, syscall.Errno) {
	h := pd.host
	r := &memoryRegion{start: args[0], length: args[1], iova: args[2], access: uint32(args[3])}
	h.hasRegistered = true
	if h.lacksCopyOnFork && !h.forkInitialized {
		h.fabric.violate("host %d registered memory without ibv_fork_init, and its kernel has no copy-on-fork", h.index)
	}
	if errno := pd.validate(r); errno != 0 {
		return 0, errno
	}
	if h.touchesGPU(r.start, r.length) {
		r.gpu = h.gpuMemoryAround(r.start, r.length)
		if r.gpu == nil || !h.peermem {
			return 0, syscall.EFAULT
		}
	} else if !isMapped(r.start, r.length) {
		return 0, syscall.EFAULT
	}
	r.c.address = r.start
	return pd.add(r), 0
}

func (pd *protectionDomain) registerDmabuf(args arguments) (uintptr, syscall.Errno) {
	offset, fd := args[0], int(int32(args[3]))
	if !pd.host.dmabuf {
		return 0, syscall.EOPNOTSUPP
	}
	e, errno := pd.host.exportOf(fd)
	if errno != 0 {
		return 0, errno
	}
	r := &memoryRegion{start: e.address + offset, length: args[1], iova: args[2], access: uint32(args[4]), gpu: e.memory}
	if errno := pd.validate(r); errno != 0 {
		return 0, errno
	}
	if !within(offset, r.length, 0, e.size) {
		return 0, syscall.EINVAL
	}
	r.c.address = offset
	return pd.add(r), 0
}

// validate makes the checks that all kinds of registration share.
func (pd *protectionDomain) validate(r *memoryRegion) syscall.Errno {
	const known = accessLocalWrite | accessRemoteWrite | accessRemoteRead | accessRemoteAtomic | accessOptional
	switch {
	case pd.context.device.dead:
		return syscall.EIO
	case r.length == 0 || r.start+r.length < r.start || r.start%pageSize != r.iova%pageSize:
		return syscall.EINVAL
	case r.access&^known != 0:
		return syscall.EOPNOTSUPP
	case r.access&(accessRemoteWrite|accessRemoteAtomic) != 0 && r.access&accessLocalWrite == 0:
		return syscall.EINVAL
	}
	return 0
}

func (pd *protectionDomain) add(r *memoryRegion) uintptr {
	h, d := pd.host, pd.context.device
	h.fabric.lastKey += 2
	r.pd = pd
	r.c = cMR{
		context: pd.c.context, pd: addressOf(&pd.c), address: r.c.address, length: r.length,
		lkey: h.fabric.lastKey, rkey: h.fabric.lastKey + 1,
	}
	d.regions[r.c.lkey] = r
	d.regions[r.c.rkey] = r
	pd.users++
	h.open.MRs++
	if r.gpu == nil {
		h.registered += int64(r.length)
	}
	return h.publish(r, addressOf(&r.c))
}

func (r *memoryRegion) deregister(arguments) (uintptr, syscall.Errno) {
	d := r.pd.context.device
	r.destroyed = true
	delete(d.regions, r.c.lkey)
	delete(d.regions, r.c.rkey)
	r.fabric.quiesced(func() {
		d.adapter.settle(func(w gpuWrite) bool { return w.region == r })
	})
	r.pd.users--
	r.host.open.MRs--
	if r.gpu == nil {
		r.host.registered -= int64(r.length)
	}
	return 0, 0
}

// region returns the region that a key names, if it belongs to this domain, covers the range and allows the access.
// The key must be an rkey if the access is a remote one, and an lkey otherwise.
func (pd *protectionDomain) region(key uint32, address, length uintptr, access uint32) *memoryRegion {
	r := pd.context.device.regions[key]
	remote := access&(accessRemoteRead|accessRemoteWrite) != 0
	if r == nil || r.pd != pd || remote != (key == r.c.rkey) || r.access&access != access || !within(address, length, r.iova, r.length) {
		return nil
	}
	return r
}

// within reports whether the first range lies inside the second.
func within(address, length, outerAddress, outerLength uintptr) bool {
	return address >= outerAddress && length <= outerLength && address-outerAddress <= outerLength-length
}

var pageSize = uintptr(os.Getpagesize())

// pagesAround widens a range to whole pages.
func pagesAround(address, length uintptr) (start, size uintptr) {
	start = address &^ (pageSize - 1)
	return start, (address - start + length + pageSize - 1) &^ (pageSize - 1)
}

// isMapped asks the kernel by an asynchronous msync, which does nothing but check the range.
func isMapped(address, length uintptr) bool {
	start, size := pagesAround(address, length)
	_, _, errno := unix.Syscall(unix.SYS_MSYNC, start, size, unix.MS_ASYNC)
	return errno != unix.ENOMEM
}
