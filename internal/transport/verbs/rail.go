package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
)

const (
	sendDepth = 64
	recvDepth = 256
	batch     = transport.MaxRemotePieces // requests in a post, and completions in a poll
	maxInline = 188                       // bytes that a write may carry in its work request, if the device allows
)

// rail is one queue pair between a local port and one of the peer's, with all that belongs to it alone.
type rail struct {
	Port
	own, theirs address

	operations     *Operations
	channel, queue uintptr    // the completion channel, and the one completion queue of sends and receives
	regions        [2]uintptr // of the incoming ring, and the outgoing one
	qp             *QueuePair
	inline         int  // the most bytes that the queue pair takes inline
	armed          bool // the completion queue has been asked for an event

	posted, completed uint64 // send requests so far
	lastRead          uint64 // posted, after the last one-sided read
	load              uint64 // bytes written, over the rail's speed
	unposted          int    // receive requests that have been used up
	staged            int    // send requests that await the next flush

	// The library reads and writes these, so they must not lie on a stack.
	Frame
	event       [2]uintptr
	sends       [batch]cSend
	parts       [batch]cPart
	recvs       [4 * batch]cRecv
	completions [batch]Completion
}

// open registers the rings and makes the queue pair. Whether or not it fails, close must follow.
func (r *rail) open(operations func() (*Operations, error), incoming, outgoing []byte) (err error) {
	if r.operations, err = operations(); err != nil {
		return err
	}
	d := r.device
	for i, ring := range [][]byte{incoming, outgoing} {
		access := [...]uintptr{accessLocalWrite | accessRemoteWrite, 0}[i]
		r.regions[i], err = create("ibv_reg_mr", d.domain, addressOf(&ring[0]), uintptr(len(ring)), access)
		if err != nil {
			return withMemlock(err)
		}
	}
	if r.channel, err = create("ibv_create_comp_channel", d.context); err != nil {
		return err
	}
	if err = unix.SetNonblock(r.descriptor(), true); err != nil {
		return err
	}
	if r.queue, err = create("ibv_create_cq", d.context, sendDepth+recvDepth, 0, r.channel, 0); err != nil {
		return withMemlock(err)
	}
	if err = r.createPair(); err != nil {
		return err
	}
	var port cPortAttr
	if err = do("ibv_query_port", d.context, uintptr(r.number), uintptr(unsafe.Pointer(&port))); err != nil {
		return err
	}
	var limits cDeviceAttr
	if err = do("ibv_query_device", d.context, uintptr(unsafe.Pointer(&limits))); err != nil {
		return err
	}
	r.own = address{
		Reads: uint64(min(max(min(limits.reads, limits.peerReads), 1), batch)),
		Name:  r.Name, Gbps: r.Gbps, Ethernet: r.Ethernet, GID: r.GID.As16(), LID: r.lid, MTU: uint64(port.mtu),
		Pair: uint64(r.qp.Number), PSN: rand.Uint64N(1 << 24), Key: uint64(at[cRegion](r.regions[0]).rkey),
	}
	if err = r.modify(maskInit, cAttr{state: stateInit, port: r.number, access: accessRemoteWrite | accessRemoteRead}); err != nil {
		return err
	}
	for i := range len(r.recvs) - 1 {
		r.recvs[i].next = addressOf(&r.recvs[i+1])
	}
	r.unposted = recvDepth
	return r.replenish()
}

// withMemlock names the memlock limit in an error that it may have caused.
func withMemlock(err error) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY ||
		!errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) {
		return err
	}
	return fmt.Errorf("%w: the memlock limit of %d KiB is too low (ulimit -l)", err, limit.Cur>>10)
}

func (r *rail) descriptor() int { return int(at[cChannel](r.channel).fd) }

func (r *rail) createPair() (err error) {
	for _, r.inline = range []int{maxInline, 0} { // no call tells how much a device takes
		attr := cInitAttr{
			sendCQ: r.queue, recvCQ: r.queue, sends: sendDepth, recvs: recvDepth,
			sendParts: 1, recvParts: 1, inline: uint32(r.inline), kind: reliableConnected,
		}
		var qp uintptr
		if qp, err = create("ibv_create_qp", r.device.domain, uintptr(unsafe.Pointer(&attr))); err == nil {
			r.qp = at[QueuePair](qp)
			return nil
		}
	}
	return withMemlock(err)
}

func (r *rail) modify(mask uintptr, attr cAttr) error {
	return do("ibv_modify_qp", addressOf(r.qp), uintptr(unsafe.Pointer(&attr)), mask)
}

func (r *rail) connect(theirs address) error {
	r.theirs = theirs
	reads := uint8(min(r.own.Reads, theirs.Reads))
	path := cAttr{
		state: stateReceiving, mtu: uint32(min(r.own.MTU, theirs.MTU)), peer: uint32(theirs.Pair), recvPSN: uint32(theirs.PSN),
		notReadyWait: 12, peerReads: reads, pathPort: r.number, lid: theirs.LID,
	}
	if r.Ethernet || [8]byte(r.own.GID[:]) != [8]byte(theirs.GID[:]) { // InfiniBand needs a GID only between subnets
		path.global = 1
		path.gid = theirs.GID
		path.gidIndex = uint8(r.GIDIndex)
		path.hopLimit = 255
	}
	err := r.modify(maskReceiving, path)
	if err == nil {
		// The queue pair gives up on a peer after about half a second; with 7 retries Soft-RoCE never would.
		// It waits for ever for a peer that has no receive request posted.
		err = r.modify(maskSending, cAttr{
			state: stateSending, sendPSN: uint32(r.own.PSN), timeout: 14, retries: 6, notReadyTry: 7, reads: reads,
		})
	}
	return r.named(err)
}

// named adds both ends of the rail to an error.
func (r *rail) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("from %v to %v: %w", r.own, r.theirs, err)
}

func (r *rail) close() {
	if r.operations != nil && r.operations.Release != nil {
		r.operations.Release()
	}
	if r.qp != nil {
		destroy("ibv_destroy_qp", addressOf(r.qp))
	}
	destroy("ibv_destroy_cq", r.queue)
	destroy("ibv_destroy_comp_channel", r.channel)
	for _, region := range r.regions {
		destroy("ibv_dereg_mr", region)
	}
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

func (r *rail) hasRoom() bool {
	return r.staged < batch && r.posted+uint64(r.staged)-r.completed < sendDepth
}

// stage adds a write to the next post.
func (r *rail) stage(data []byte, remote uint64, immediate uint32) {
	write := cSend{opcode: writeWithImm, immediate: immediate, remote: remote, rkey: uint32(r.theirs.Key)}
	if len(data) > 0 && len(data) <= r.inline {
		write.flags = flagInline
	}
	r.add(write, data, at[cRegion](r.regions[1]).lkey)
}

func (r *rail) add(request cSend, local []byte, key uint32) {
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

// reap empties the completion queue, and calls arrived for each of the peer's writes.
func (r *rail) reap(arrived func(immediate uint32, length int) error) (err error) {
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
				err = arrived(c.immediate, int(c.length))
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
	if r.armed {
		if r.call(getEvent, r.channel, addressOf(&r.event[0]), addressOf(&r.event[1])) != 0 {
			return nil // it has not fired
		}
		r.call(ackEvents, r.queue, 1, 0)
	}
	r.armed = true
	if result := r.call(at[cContext](r.device.context).reqNotifyCQ, r.queue, 0, 0); result != 0 {
		return r.named(fmt.Errorf("ibv_req_notify_cq: %w", syscall.Errno(result)))
	}
	return nil
}
