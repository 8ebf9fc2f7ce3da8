package verbstest

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const gpuAddress = 1 << 60 // no process has memory here

func TestAdaptersRefuseQueuePairs(t *testing.T) {
	f := NewFabric(t)
	efa := openDevice(t, f.EFA(), "efa_1")
	equal(t, efa.sysfs("link_layer"), "Unknown")
	equal(t, efa.port().linkLayer, linkUnspecified)
	efa.cq = efa.expect(0, "ibv_create_cq", efa.context, 1, 0, 0, 0)
	efa.createQP(syscall.EOPNOTSUPP, 0)

	c := newClient(t, f.SRIOV(), "mlx5_0")
	c.adapter.LimitInline(96)
	c.createQP(syscall.EINVAL, 97)
	c.createQP(0, 96)
	equal(t, c.adapter.Attempts(), 3)
}

func TestForkSupportMustComeFirstOnAnOldKernel(t *testing.T) {
	f := NewFabric(t)
	modern, careful, careless := openDevice(t, f.SRIOV(), "mlx5_0"), openDevice(t, f.SRIOV(), "mlx5_0"), f.SRIOV()
	equal(t, modern.expect(0, "ibv_is_fork_initialized"), forkUnneeded)
	careful.host.LackCopyOnFork()
	equal(t, careful.expect(0, "ibv_is_fork_initialized"), forkDisabled)
	careful.expect(0, "ibv_fork_init")
	equal(t, newClient(t, careful.host, "mlx5_0").expect(0, "ibv_is_fork_initialized"), forkEnabled)
	careless.LackCopyOnFork()
	newClient(t, careless, "mlx5_0").expect(syscall.EINVAL, "ibv_fork_init")
	violates(t, f, "host 2 registered memory without ibv_fork_init")
}

func TestSymbolsCarryTheirHost(t *testing.T) {
	old, other := NewFabric(t).SRIOV(), NewFabric(t).SRIOV()
	old.LackCopyOnFork()
	old.Hide("ibv_reg_dmabuf_mr")
	_, err := old.Symbol("ibv_reg_dmabuf_mr")
	equal(t, err != nil, true)
	function, _ := old.Symbol("ibv_is_fork_initialized")
	status, _, _ := other.Call(function)
	equal(t, status, forkDisabled)
}

func TestGPUMemoryNeedsDmabufOrPeermem(t *testing.T) {
	c := openDevice(t, NewFabric(t).SRIOV(), "mlx5_0")
	c.host.MapGPUMemory(gpuAddress, make([]byte, 2*pageSize), false)
	_, err := c.host.ExportDmabuf(gpuAddress+8, int(pageSize))
	equal(t, errors.Is(err, syscall.EINVAL), true)
	fd, err := c.host.ExportDmabuf(gpuAddress, int(pageSize))
	equal(t, err, nil)
	c.expect(syscall.EOPNOTSUPP, "ibv_reg_dmabuf_mr", c.pd, 0, 8, gpuAddress, uintptr(fd), 0)
	c.expect(syscall.EFAULT, "ibv_reg_mr", c.pd, gpuAddress, 8, 0)

	c.host.SetGPUDirect(true, true)
	_, err = os.Stat(filepath.Join(c.host.Sysfs.Root, "module/nvidia_peermem/version"))
	equal(t, err, nil)
	c.expect(0, "ibv_reg_mr", c.pd, gpuAddress, 8, 0)
	c.expect(0, "ibv_reg_dmabuf_mr", c.pd, 8, 8, gpuAddress+8, uintptr(fd), 0)
	c.expect(syscall.EINVAL, "ibv_reg_dmabuf_mr", c.pd, 0, 8, gpuAddress+8, uintptr(fd), 0)
	c.expect(syscall.EINVAL, "ibv_reg_dmabuf_mr", c.pd, 8, pageSize, gpuAddress+8, uintptr(fd), 0)
	unix.Close(fd)
	c.expect(syscall.EBADF, "ibv_reg_dmabuf_mr", c.pd, 0, 8, gpuAddress, ^uintptr(0), 0)
	equal(t, c.host.RegisteredBytes(), 0)
}

func TestGPUWritesAppearAtAFlush(t *testing.T) {
	f, a, b := connected(t)
	b.host.SetGPUDirect(true, true)
	memory := make([]byte, 2*pageSize)
	unmap := b.host.MapGPUMemory(gpuAddress, memory, true)
	b.host.MapMemoryOfGPU(1, 2*gpuAddress, make([]byte, 8), true)
	fd, _ := b.host.ExportDmabuf(gpuAddress+pageSize, int(pageSize))
	mr := at[cMR](b.expect(0, "ibv_reg_dmabuf_mr", b.pd, 0, pageSize, 0, uintptr(fd), allAccess))
	unix.Close(fd)
	write := cSendWR{opcode: opWrite, flags: sendSignaled, remote: 1, rkey: mr.rkey}
	a.buffer[0] = 9
	equal(t, a.do(write, a.part(1)), statusSuccess)

	loopbackRead := func(adapter string, address uintptr) byte {
		c := newClient(t, b.host, adapter)
		c.address(c)
		c.connect()
		key := at[cMR](c.expect(0, "ibv_reg_mr", c.pd, address, 1, allAccess)).rkey
		equal(t, c.do(cSendWR{opcode: opRead, flags: sendSignaled, remote: address, rkey: key}, c.part(1)), statusSuccess)
		return c.buffer[0]
	}
	loopbackRead("mlx5_1", gpuAddress)
	loopbackRead("mlx5_0", 2*gpuAddress)
	equal(t, memory[pageSize+1], 0)
	loopbackRead("mlx5_0", gpuAddress)
	equal(t, memory[pageSize+1], 9)
	equal(t, b.host.GPUBytes(), 1)

	b.host.BreakPeerToPeer()
	a.buffer[0] = 10
	equal(t, a.do(write, a.part(1)), statusSuccess)
	equal(t, loopbackRead("mlx5_0", gpuAddress), 0xff)
	equal(t, memory[pageSize+1], 9)
	unmap()
	a.do(write, a.part(1))
	violates(t, f, "not mapped")
}
