package verbstest

import "time"

const (
	// chunkSize is the most that one step copies. A request can be cut off between any two chunks.
	chunkSize = 64 << 10

	// A throttled port passes about throttleSlice of its time in one chunk. It may make up for throttleSlack
	// of idleness, because timers fire late.
	throttleSlice = 5 * time.Millisecond
	throttleSlack = 2 * time.Millisecond
)

// endpoint is the source or the destination of a copy.
type endpoint struct {
	qp      *queuePair
	region  *memoryRegion // nil for inline data
	address uintptr       // in the process or on the GPU
	inline  []byte
}

func (r *memoryRegion) endpoint(q *queuePair, iova uintptr) endpoint {
	return endpoint{qp: q, region: r, address: r.start + (iova - r.iova)}
}

func (e endpoint) gpu() *gpuMemory {
	if e.region == nil {
		return nil
	}
	return e.region.gpu
}

// localEndpoint returns the local memory of a request's next byte, and how many bytes lie together there.
func (q *queuePair) localEndpoint(r *request) (endpoint, int) {
	skip := r.moved
	for _, part := range r.parts {
		if skip < int(part.length) {
			return q.device.regions[part.lkey].endpoint(q, part.address+uintptr(skip)), int(part.length) - skip
		}
		skip -= int(part.length)
	}
	return endpoint{qp: q, inline: r.inline[r.moved:]}, r.length - r.moved
}

// transfer moves the next chunk of a request that has passed all checks, unless a throttled port makes it wait.
// It releases the mutex during the copy.
func (q *queuePair) transfer(r *request, peer *queuePair, remote *memoryRegion) {
	f := q.fabric
	from, length := q.localEndpoint(r)
	to := remote.endpoint(peer, r.wr.remote+uintptr(r.moved))
	if r.wr.opcode == opRead {
		from, to = to, from
	}
	length = min(length, chunkSize)
	if !q.isLoopback() {
		length = q.pace(from.qp.adapter, to.qp.adapter, length)
		if length == 0 {
			return
		}
		f.count(from, to, int64(length))
	}
	r.moved += length
	if from.isStale(length) || to.isStale(length) {
		f.violate("%v accessed GPU memory that is not mapped, through a registration that still exists", q)
		return
	}

	var fault any
	f.dma.Lock()
	f.unlocked(func() {
		defer f.dma.Unlock()
		defer func() { fault = recover() }()
		to.write(from.read(length), from.qp)
	})
	if fault != nil {
		f.violate("%v accessed memory that was unmapped or protected while it was registered: %v", q, fault)
	}
}

// pace returns how many of the wanted bytes may pass now. If that is none, the queue pair has reserved time
// on the throttled ports, and waits for it.
func (q *queuePair) pace(sender, receiver *Adapter, wanted int) int {
	if q.allowance > 0 || sender.rate == 0 && receiver.rate == 0 {
		if q.allowance > 0 {
			wanted = min(wanted, q.allowance)
		}
		q.allowance = 0
		return wanted
	}
	for _, rate := range []int{sender.rate, receiver.rate} {
		if rate > 0 {
			wanted = min(wanted, max(1, rate/int(time.Second/throttleSlice)))
		}
	}
	q.allowance = wanted
	q.reserve(&sender.sendingUntil, sender.rate)
	q.reserve(&receiver.receivingUntil, receiver.rate)
	return 0
}

// reserve books the time that the allowance takes in one direction of a port.
func (q *queuePair) reserve(busyUntil *time.Time, rate int) {
	if rate == 0 {
		return
	}
	if earliest := time.Now().Add(-throttleSlack); busyUntil.Before(earliest) {
		*busyUntil = earliest
	}
	*busyUntil = busyUntil.Add(time.Duration(q.allowance) * time.Second / time.Duration(rate))
	if busyUntil.After(q.notBefore) {
		q.notBefore = *busyUntil
	}
}

// count records bytes that cross the network.
func (f *Fabric) count(from, to endpoint, bytes int64) {
	path := &from.qp.attr.path
	f.byClass[int(path.trafficClass)] += bytes
	f.byLevel[int(path.serviceLevel)] += bytes
	from.qp.adapter.sent += bytes
	to.qp.adapter.received += bytes
	for _, e := range []endpoint{from, to} {
		a := e.qp.adapter
		if e.region == nil {
			a.inlineBytes += bytes
			continue
		}
		if e.region.access&accessRelaxed != 0 {
			a.relaxedBytes += bytes
		}
		if e.region.gpu != nil {
			a.host.gpuBytes += bytes
		}
	}
}

// isStale reports whether the endpoint is GPU memory that has no bytes behind it.
func (e endpoint) isStale(length int) bool {
	m := e.gpu()
	return m != nil && !within(e.address, uintptr(length), m.address, uintptr(len(m.bytes)))
}

// read needs the fabric's dma mutex, and not the other one.
func (e endpoint) read(length int) []byte {
	if e.region == nil {
		return e.inline[:length]
	}
	if m := e.gpu(); m != nil {
		return e.qp.adapter.readGPU(m, e.address-m.address, length)
	}
	return bytesAt(e.address, length)
}

// write needs the fabric's dma mutex, and not the other one.
func (e endpoint) write(data []byte, source *queuePair) {
	if m := e.gpu(); m != nil {
		e.qp.adapter.writeGPU(gpuWrite{region: e.region, offset: e.address - m.address, data: data, source: source, destination: e.qp})
		return
	}
	copy(bytesAt(e.address, len(data)), data)
}
