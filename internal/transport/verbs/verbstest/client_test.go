package verbstest

import (
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	allAccess = accessLocalWrite | accessRemoteWrite | accessRemoteRead
	initMask  = maskState | maskPkeyIndex | maskPort | maskAccess
	rtrMask   = maskState | maskPath | maskMTU | maskDestination | maskRecvPSN | maskResponderReads | maskRNRTimer
	rtsMask   = maskState | maskSendPSN | maskTimeout | maskRetries | maskRNRRetries | maskInitiatorReads

	bufferSize = 1 << 20
	depth      = 8
)

// client is one end of a connection. It reaches the fake only through Symbol, Call and sysfs.
type client struct {
	t                            *testing.T
	host                         *Host
	adapter                      *Adapter
	context, pd, channel, cq, qp uintptr
	buffer                       []byte
	mr                           *cMR
	attr                         cQPAttr // for all the moves to RTS
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// violates checks that there have been violations, and that they all contain some words.
func violates(t *testing.T, f *Fabric, words string) {
	t.Helper()
	all := f.TakeViolations()
	if len(all) == 0 || strings.Count(strings.Join(all, "\n"), words) < len(all) {
		t.Fatalf("the violations are %q, want %q", all, words)
	}
}

//go:uintptrescapes
func (c *client) call(name string, args ...uintptr) (uintptr, syscall.Errno) {
	c.t.Helper()
	function, err := c.host.Symbol(name)
	equal(c.t, err, nil)
	locate, _ := c.host.Symbol("__errno_location")
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno, _, _ := c.host.Call(locate)
	*at[int32](errno) = 0
	result, _, _ := c.host.Call(function, args...)
	return result, syscall.Errno(*at[int32](errno))
}

// expect calls a function, checks its errno, and returns its result.
//
//go:uintptrescapes
func (c *client) expect(want syscall.Errno, name string, args ...uintptr) uintptr {
	c.t.Helper()
	result, errno := c.call(name, args...)
	equal(c.t, errno, want)
	return result
}

// openDevice opens an adapter and allocates a protection domain. The context is 0 if the adapter is not listed.
func openDevice(t *testing.T, h *Host, name string) *client {
	c := &client{t: t, host: h, adapter: h.Adapter(name)}
	var count int32
	list := c.expect(0, "ibv_get_device_list", uintptr(unsafe.Pointer(&count)))
	for _, device := range unsafe.Slice(at[uintptr](list), count) {
		if unix.BytePtrToString(at[byte](c.expect(0, "ibv_get_device_name", device))) == name {
			c.context = c.expect(0, "ibv_open_device", device)
			c.pd = c.expect(0, "ibv_alloc_pd", c.context)
			equal(t, unix.SetNonblock(int(at[cContext](c.context).asyncFD), true), nil)
		}
	}
	c.expect(0, "ibv_free_device_list", list)
	return c
}

// newClient makes a queue pair in the state RESET, and registers a buffer.
func newClient(t *testing.T, h *Host, name string) *client {
	c := openDevice(t, h, name)
	c.buffer = make([]byte, bufferSize)
	c.mr = at[cMR](c.expect(0, "ibv_reg_mr", c.pd, addressOf(&c.buffer[0]), bufferSize, allAccess))
	c.channel = c.expect(0, "ibv_create_comp_channel", c.context)
	equal(t, unix.SetNonblock(int(at[cChannel](c.channel).fd), true), nil)
	c.cq = c.expect(0, "ibv_create_cq", c.context, depth, 0, c.channel, 0)
	c.qp = c.createQP(0, 64)
	c.attr = cQPAttr{
		port: 1, access: allAccess, mtu: mtu1024, recvPSN: psnMask, sendPSN: psnMask,
		initiatorReads: 4, responderReads: 4, rnrTimer: 12, timeout: 10, retries: 7, rnrRetries: 7,
	}
	return c
}

func (c *client) createQP(want syscall.Errno, inline uint32) uintptr {
	c.t.Helper()
	attr := cQPInitAttr{sendCQ: c.cq, recvCQ: c.cq, maxSends: depth, maxRecvs: depth, maxSendSGE: 2, maxInline: inline, kind: typeRC}
	return c.expect(want, "ibv_create_qp", c.pd, uintptr(unsafe.Pointer(&attr)))
}

func (c *client) sysfs(name string) string {
	text, _ := os.ReadFile(filepath.Join(c.host.Sysfs.Root, "class/infiniband", c.adapter.Name, "ports/1", name))
	return strings.TrimSpace(string(text))
}

func (c *client) port() (attr cPortAttr) {
	c.expect(0, "ibv_query_port", c.context, 1, uintptr(unsafe.Pointer(&attr)))
	return attr
}

func (c *client) gid(index uint8) netip.Addr {
	return netip.MustParseAddr(c.sysfs("gids/" + strconv.Itoa(int(index))))
}

// address fills in a correct path to a peer.
func (c *client) address(peer *client) {
	c.attr.destination = at[cQP](peer.qp).number
	c.attr.path = cAHAttr{port: 1, dlid: peer.port().lid, hopLimit: 64, global: c.port().flags & portGRHRequired}
	if c.sysfs("link_layer") == "Ethernet" {
		c.attr.path.sgidIndex = 3
	}
	c.attr.path.dgid = peer.gid(c.attr.path.sgidIndex).As16()
}

func (c *client) move(want syscall.Errno, state uint32, mask uintptr) {
	c.t.Helper()
	attr := c.attr
	attr.state = state
	c.expect(want, "ibv_modify_qp", c.qp, uintptr(unsafe.Pointer(&attr)), mask)
}

func (c *client) connect() {
	c.t.Helper()
	c.move(0, stateInit, initMask)
	c.move(0, stateRTR, rtrMask)
	c.move(0, stateRTS, rtsMask)
}

// pair returns two clients on new hosts that have each other's addresses, and are not connected yet.
func pair(t *testing.T, newHost func() *Host, name string) (a, b *client) {
	a, b = newClient(t, newHost(), name), newClient(t, newHost(), name)
	a.address(b)
	b.address(a)
	return a, b
}

// connected returns two connected clients on a new InfiniBand fabric, after a function has changed their attributes.
func connected(t *testing.T, adjust ...func(a, b *client)) (f *Fabric, a, b *client) {
	f = NewFabric(t)
	a, b = pair(t, f.SRIOV, "mlx5_0")
	for _, do := range adjust {
		do(a, b)
	}
	a.connect()
	b.connect()
	return f, a, b
}

// patient gives the first client 34 s before it fails.
func patient(a, _ *client) { a.attr.timeout = 20 }

func (c *client) part(length int) cSGE { return cSGE{c.mr.address, uint32(length), c.mr.lkey} }

// request returns a signaled request for the start of the client's buffer.
func (c *client) request(opcode uint32) cSendWR {
	return cSendWR{opcode: opcode, flags: sendSignaled, remote: c.mr.address, rkey: c.mr.rkey}
}

//go:uintptrescapes
func (c *client) invoke(function uintptr, args ...uintptr) int32 {
	result, _, _ := c.host.Call(function, args...)
	return int32(result)
}

func (c *client) post(wr cSendWR, parts ...cSGE) syscall.Errno {
	var pinner runtime.Pinner // the request holds the list's address as a number, so the list must not move
	defer pinner.Unpin()
	if len(parts) > 0 {
		pinner.Pin(&parts[0])
		wr.list, wr.count = addressOf(&parts[0]), int32(len(parts))
	}
	var bad uintptr
	return syscall.Errno(c.invoke(at[cContext](c.context).postSend, c.qp, uintptr(unsafe.Pointer(&wr)), uintptr(unsafe.Pointer(&bad))))
}

func (c *client) postRecv(id uint64) syscall.Errno {
	wr := cRecvWR{id: id}
	var bad uintptr
	return syscall.Errno(c.invoke(at[cContext](c.context).postRecv, c.qp, uintptr(unsafe.Pointer(&wr)), uintptr(unsafe.Pointer(&bad))))
}

func (c *client) poll() (wc cWC, n int32) {
	n = c.invoke(at[cContext](c.context).pollCQ, c.cq, 1, uintptr(unsafe.Pointer(&wc)))
	return wc, n
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); !condition(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatal("the condition never came true")
		}
	}
}

// next waits for a completion.
func (c *client) next() (wc cWC) {
	c.t.Helper()
	eventually(c.t, func() bool {
		var n int32
		wc, n = c.poll()
		return n == 1
	})
	return wc
}

// do posts a request and returns the status of its completion.
func (c *client) do(wr cSendWR, parts ...cSGE) uint32 {
	c.t.Helper()
	equal(c.t, c.post(wr, parts...), 0)
	return c.next().status
}

// staysQuiet checks that nothing completes for longer than the clients' default retries last.
func (c *client) staysQuiet() {
	c.t.Helper()
	time.Sleep(60 * time.Millisecond)
	_, n := c.poll()
	equal(c.t, n, 0)
}

func readable(fd int32) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: fd, Events: unix.POLLIN}}, 0)
	return n == 1
}

// event reads an asynchronous event that has already been raised.
func (c *client) event() (event cAsyncEvent) {
	c.t.Helper()
	equal(c.t, readable(at[cContext](c.context).asyncFD), true)
	c.expect(0, "ibv_get_async_event", c.context, uintptr(unsafe.Pointer(&event)))
	return event
}

func (c *client) close() {
	c.t.Helper()
	c.expect(0, "ibv_destroy_qp", c.qp)
	c.expect(0, "ibv_destroy_cq", c.cq)
	c.expect(0, "ibv_destroy_comp_channel", c.channel)
	c.expect(0, "ibv_dereg_mr", addressOf(c.mr))
	c.expect(0, "ibv_dealloc_pd", c.pd)
	c.expect(0, "ibv_close_device", c.context)
}
