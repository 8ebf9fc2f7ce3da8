package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
)

const (
	sendDepth = 64
	recvDepth = 256
	batch     = transport.MaxRemotePieces // requests in a post, and completions in a poll
)

// inlineSizes are the amounts of inline data to ask for, in turn, since no call tells how much a device takes.
// The first fills four cache lines of a request on mlx5. irdma takes 101 bytes, and some bnxt_re 96.
var inlineSizes = [...]int{188, 128, 96, 64, 32, 0}

// The directions of a rail's load.
const outgoing, incoming = 0, 1

// rail is one queue pair between a local port and one of the peer's, with all that belongs to it alone.
type rail struct {
	// The device's goroutine reads these, which do not change while the rail is attached to it.
	Port
	wake           func()  // may be nil
	channel, queue uintptr // the completion channel, and the one completion queue of sends and receives
	qp             *QueuePair

	failure atomic.Pointer[error] // set by the device's goroutine

	config      *Config
	device      *device // nil once the rail is closed
	operations  *Operations
	own, theirs endpoint
	inline      int   // the most bytes that the queue pair takes inline
	armed       bool  // the completion queue has been asked for an event
	loopback    *rail // for flushes of device memory; nil until the first

	localKey uint32 // of the stream's private memory
	slotKeys keys

	posted, completed uint64    // send requests so far
	lastRead          uint64    // posted, after the last read
	lastProbe         uint64    // posted, after the last probe
	load              [2]uint64 // bytes written and bytes fetched, over the rail's speed
	unposted          int       // receive requests that have been used up
	staged            int       // send requests that await the next flush

	// The library reads and writes these, so they must not lie on a stack.
	Frame
	event       [2]uintptr
	sends       [batch]cSend
	parts       [batch]cPart
	recvs       [4 * batch]cRecv
	completions [batch]Completion
}

// newRail returns a queue pair that is ready to be connected. Wrap, unless it is nil, stands between it and its adapter.
func (c *Config) newRail(port *Port, wrap func(own *Operations) (*Operations, error), wake func()) (*rail, error) {
	d, err := c.System.open(port.adapter)
	if err != nil {
		return nil, err
	}
	r := &rail{Port: *port, wake: wake, config: c, device: d, operations: d.operations}
	if wrap != nil {
		r.operations, err = wrap(d.operations)
	}
	if err == nil {
		err = r.createQueues()
	}
	if err == nil {
		err = d.attach(r)
	}
	if err == nil {
		err = r.initialize()
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *rail) createQueues() (err error) {
	d := r.device
	if r.channel, err = d.create("ibv_create_comp_channel", d.context); err != nil {
		return err
	}
	if err = unix.SetNonblock(r.descriptor(), true); err != nil {
		return err
	}
	if r.queue, err = d.create("ibv_create_cq", d.context, sendDepth+recvDepth, 0, r.channel, 0); err != nil {
		return withMemlock(err)
	}
	for _, r.inline = range inlineSizes {
		if r.inline > int(d.inline.Load()) {
			continue
		}
		attr := cInitAttr{
			sendCQ: r.queue, recvCQ: r.queue, sends: sendDepth, recvs: recvDepth,
			sendParts: 1, recvParts: 1, inline: uint32(r.inline), kind: reliableConnected,
		}
		var qp uintptr
		if qp, err = d.create("ibv_create_qp", d.domain, uintptr(unsafe.Pointer(&attr))); err == nil {
			r.qp = at[QueuePair](qp)
			d.inline.Store(int32(r.inline))
			return nil
		}
		if errors.Is(err, unix.ENOMEM) {
			break // less inline data might fit, but the device would then keep to that for good
		}
	}
	return withMemlock(err)
}

// initialize takes the queue pair to the state INIT, and posts its receives.
func (r *rail) initialize() error {
	d := r.device
	var port cPortAttr
	if err := d.do("ibv_query_port", d.context, uintptr(r.number), uintptr(unsafe.Pointer(&port))); err != nil {
		return err
	}
	r.own = endpoint{
		port: r.facts(), MTU: uint64(port.mtu), Pair: uint64(r.qp.Number), PSN: rand.Uint64N(1 << 24), Reads: uint64(d.reads),
		NeedsGRH: port.flags&portNeedsGRH != 0,
	}
	attr := cAttr{state: stateInit, port: r.number, access: accessRemoteWrite | accessRemoteRead}
	if !r.Ethernet {
		attr.pkeyIndex = r.config.PKeyIndex
	}
	if attr.pkeyIndex > 0 && attr.pkeyIndex >= port.pkeys {
		return fmt.Errorf("TUTTI_RDMA_PKEY_INDEX is %d, but the port has %d partition keys", attr.pkeyIndex, port.pkeys)
	}
	if err := r.modify(maskInit, attr); err != nil {
		return err
	}
	for i := range len(r.recvs) - 1 {
		r.recvs[i].next = addressOf(&r.recvs[i+1])
	}
	r.unposted = recvDepth
	return r.replenish()
}

func (r *rail) descriptor() int { return int(at[cChannel](r.channel).fd) }

// named adds both ends of the rail to an error.
func (r *rail) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("from %v to %v: %w", r.own, r.theirs, err)
}

// close may be called again. Once it has returned, the adapter does nothing more for this queue pair or its peer.
func (r *rail) close() {
	d := r.device
	if d == nil {
		return
	}
	r.device = nil
	d.detach(r)
	if r.operations != nil && r.operations.Release != nil {
		r.operations.Release()
	}
	d.destroy("ibv_destroy_qp", addressOf(r.qp))
	d.destroy("ibv_destroy_cq", r.queue)
	d.destroy("ibv_destroy_comp_channel", r.channel)
	d.release()
}

func (r *rail) post(name string, post PostFunc, first uintptr) error {
	if errno := post(&r.Frame, r.qp, first, nil); errno != 0 {
		return r.named(fmt.Errorf("%s: %w", name, errno))
	}
	return nil
}

// replenish posts receive requests in place of those that are used up. Each incoming write uses one, for its immediate value.
func (r *rail) replenish() error {
	for ; r.unposted >= len(r.recvs); r.unposted -= len(r.recvs) {
		if err := r.post("post-recv", r.operations.PostRecv, addressOf(&r.recvs[0])); err != nil {
			return err
		}
	}
	return nil
}

func (r *rail) addLoad(direction, bytes int) {
	r.load[direction] += uint64(bytes) << 10 / uint64(min(r.Gbps, r.theirs.port.Gbps))
}

// hasRoom reports whether that many more requests may be staged.
func (r *rail) hasRoom(requests int) bool {
	return r.staged+requests <= batch && r.posted+uint64(r.staged+requests)-r.completed <= sendDepth
}

// hasRoomForReads is hasRoom for reads, which leave a part of the queue to the stream's writes.
func (r *rail) hasRoomForReads(reads int) bool {
	return r.hasRoom(reads) && r.posted+uint64(r.staged+reads)-r.completed <= sendDepth-batch
}

// stageWrite adds a write from the stream's private memory to the next post. The peer hears the notice when that has landed.
func (r *rail) stageWrite(data []byte, remote uint64, notice uint32) {
	write := cSend{opcode: writeWithImm, immediate: notice, remote: remote, rkey: uint32(r.theirs.Key)}
	if len(data) > 0 && len(data) <= r.inline {
		write.flags = flagInline
	}
	r.stage(write, data, r.localKey)
}

// stageRead adds a read to the next post.
func (r *rail) stageRead(into []byte, localKey uint32, remote uint64, remoteKey uint32) {
	r.stage(cSend{opcode: rdmaRead, remote: remote, rkey: remoteKey}, into, localKey)
	r.lastRead = r.posted + uint64(r.staged)
}

func (r *rail) stage(request cSend, local []byte, key uint32) {
	send, part := &r.sends[r.staged], &r.parts[r.staged]
	*send = request
	if len(local) > 0 {
		*part = cPart{addressOf(&local[0]), uint32(len(local)), key}
		send.parts, send.partCount = addressOf(part), 1
	}
	if r.staged > 0 {
		r.sends[r.staged-1].next = addressOf(send)
	}
	r.staged++
}

// flush posts what is staged. Unless confirmed is set it asks for a completion
// only once in a batch of requests, and that stands for all before it.
func (r *rail) flush(confirmed bool) error {
	if r.staged == 0 {
		return nil
	}
	before := r.posted
	last := &r.sends[r.staged-1]
	r.posted += uint64(r.staged)
	r.staged = 0
	if confirmed || r.posted/batch != before/batch {
		last.id = r.posted
		last.flags |= flagSignaled
	}
	return r.post("post-send", r.operations.PostSend, addressOf(&r.sends[0]))
}

// reap empties the completion queue, and calls hear for each of the peer's writes.
func (r *rail) reap(hear func(notice uint32, length int) error) (err error) {
	if failure := r.failure.Load(); failure != nil {
		return r.named(*failure)
	}
	for n := batch; n == batch; {
		n = r.operations.Poll(&r.Frame, r.queue, r.completions[:])
		if n < 0 {
			return r.named(errors.New("polling for completions failed"))
		}
		for i := range n {
			switch c := &r.completions[i]; {
			case c.Status != 0:
				err = fmt.Errorf("%s (status %d, vendor code %#x)", statusText(c.Status), c.Status, c.vendor)
			case c.opcode&completedRecv == 0:
				r.completed = c.id
			default:
				r.unposted++
				err = hear(c.immediate, int(c.length))
			}
			if err != nil {
				return r.named(err)
			}
		}
	}
	return r.replenish()
}

// arm has the next completion make the channel readable.
func (r *rail) arm() error {
	d := r.device
	if r.armed {
		if r.call(d.Library, d.getEvent, r.channel, addressOf(&r.event[0]), addressOf(&r.event[1])) != 0 {
			return nil // it has not fired
		}
		r.call(d.Library, d.ackEvents, r.queue, 1, 0)
	}
	r.armed = true
	if result := r.call(d.Library, at[cContext](d.context).reqNotifyCQ, r.queue, 0, 0); result != 0 {
		return r.named(fmt.Errorf("ibv_req_notify_cq: %w", syscall.Errno(result)))
	}
	return nil
}
