package gpu

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// Block is memory from a pool: either pinned host memory, or a job cache on the device.
type Block struct {
	At        Pointer
	Bytes     []byte // nil for a job cache
	size      int
	free      func()    // returns the memory to the driver
	idleSince time.Time // guarded by the pool's lock
}

// pool keeps blocks for reuse, since allocating one takes milliseconds and freeing one waits for every stream.
type pool struct {
	alloc        func(size int) (*Block, error)
	scheduleTrim func() // arranges a later call of trim

	mu   sync.Mutex
	idle map[int][]*Block // by size class, the longest idle first
}

const (
	// keepIdle is how long a large block is kept unused. A training loop needs its blocks again well within that time.
	keepIdle = 10 * time.Second
	// smallBlock is the size up to which a block never expires, since nearly every operation takes one.
	smallBlock = 64 << 10
	// Every call that is queued takes a page, so those are allocated slabPages at a time.
	pageSize, slabPages = 4 << 10, 64
)

// sizeClass rounds a size up to a multiple of 4 KiB, and a large one by at most a quarter.
func sizeClass(size int) int {
	step := 1 << max(bits.Len(uint(size))-3, 12)
	return (max(size, 1) + step - 1) &^ (step - 1)
}

func (p *pool) get(size int) (*Block, error) {
	size = sizeClass(size)
	if b := p.takeIdle(size); b != nil {
		return b, nil
	}
	if size != pageSize {
		return p.alloc(size)
	}
	slab, err := p.alloc(slabPages * pageSize)
	if err != nil {
		return nil, err
	}
	pages := slab.split(slabPages)
	for _, page := range pages[1:] {
		p.put(page)
	}
	return pages[0], nil
}

// split cuts a block into equal ones. Its memory goes back to the driver when the last of those is freed.
func (b *Block) split(n int) []*Block {
	var freed atomic.Int32
	free := func() {
		if int(freed.Add(1)) == n {
			b.free()
		}
	}
	parts, size := make([]*Block, n), b.size/n
	for i := range parts {
		parts[i] = &Block{At: b.At + Pointer(i*size), size: size, free: free}
		if b.Bytes != nil {
			parts[i].Bytes = b.Bytes[i*size:][:size:size]
		}
	}
	return parts
}

func (p *pool) takeIdle(size int) *Block {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := p.idle[size]
	if len(idle) == 0 {
		return nil
	}
	p.idle[size] = idle[:len(idle)-1]
	return idle[len(idle)-1]
}

func (p *pool) put(b *Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idle == nil {
		p.idle = make(map[int][]*Block)
	}
	b.idleSince = time.Now()
	p.idle[b.size] = append(p.idle[b.size], b)
	if b.size > smallBlock {
		p.scheduleTrim()
	}
}

// trim removes and returns the large blocks that have been idle for maxIdle, or all idle blocks if maxIdle is 0.
// It reports whether any blocks are left that will expire later.
func (p *pool) trim(maxIdle time.Duration) (expired []*Block, more bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for size, idle := range p.idle {
		if size <= smallBlock && maxIdle > 0 {
			continue
		}
		for len(idle) > 0 && time.Since(idle[0].idleSince) >= maxIdle {
			expired = append(expired, idle[0])
			idle = slices.Delete(idle, 0, 1)
		}
		p.idle[size] = idle
		more = more || len(idle) > 0
	}
	return expired, more
}

func (d *Device) allocPinned(size int) (*Block, error) {
	bytes, err := d.driver.Pin(size)
	if err != nil {
		return nil, err
	}
	at := Pointer(uintptr(unsafe.Pointer(&bytes[0])))
	return &Block{At: at, Bytes: bytes, size: size, free: func() { d.driver.Unpin(bytes) }}, nil
}

func (d *Device) allocCache(size int) (*Block, error) {
	at, err := d.driver.Alloc(size)
	if err != nil {
		return nil, err
	}
	free := func() { _ = d.driver.Free(at) } // if that fails, the memory has gone with its context
	return &Block{At: at, size: size, free: free}, nil
}

// Borrow returns pinned host memory of at least that size.
func (d *Device) Borrow(size int) (*Block, error) { return d.pinned.get(size) }

// Return gives back what Borrow returned.
func (d *Device) Return(b *Block) { d.pinned.put(b) }

func wordsOf[T any](bytes []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(bytes))), len(bytes)/int(unsafe.Sizeof(*new(T))))
}
