package gpu

import (
	"math/bits"
	"slices"
	"sync"
	"time"
	"unsafe"
)

// Block is pinned host memory, or spare device memory, from a pool.
type Block struct {
	At    Pointer
	Bytes []byte // nil on the device
	size  int
	free  func()
	idle  time.Time // since
}

// pool keeps blocks for reuse, since making one takes milliseconds and freeing one waits for every stream.
type pool struct {
	make func(size int) (*Block, error)
	tend func() // has the janitor come and trim it

	mu   sync.Mutex
	free map[int][]*Block // by size, the longest idle first
}

// keepIdle is how long a block is kept unused.
const keepIdle = 10 * time.Second

// smallBlock is the size up to which a block is kept for longer, since nearly every call takes one.
const smallBlock = 64 << 10

// classOf rounds a size up, by a quarter at most.
func classOf(size int) int {
	step := 1 << max(bits.Len(uint(size))-3, 12)
	return (max(size, 1) + step - 1) &^ (step - 1)
}

func (p *pool) get(size int) (*Block, error) {
	size = classOf(size)
	p.mu.Lock()
	if free := p.free[size]; len(free) > 0 {
		defer p.mu.Unlock()
		p.free[size] = free[:len(free)-1]
		return free[len(free)-1], nil
	}
	p.mu.Unlock()
	return p.make(size)
}

func (p *pool) put(b *Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.free == nil {
		p.free = make(map[int][]*Block)
	}
	b.idle, p.free[b.size] = time.Now(), append(p.free[b.size], b)
	if b.size > smallBlock {
		p.tend()
	}
}

func (p *pool) idleSizes() (sizes []int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for size, free := range p.free {
		sizes = append(sizes, slices.Repeat([]int{size}, len(free))...)
	}
	return sizes
}

// trim takes out the large blocks that have been idle for that long, or with 0 all blocks. It reports whether any large ones are left.
func (p *pool) trim(idle time.Duration) (stale []*Block, more bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for size, free := range p.free {
		if size <= smallBlock && idle > 0 {
			continue
		}
		for len(free) > 0 && time.Since(free[0].idle) >= idle {
			stale, free = append(stale, free[0]), slices.Delete(free, 0, 1)
		}
		p.free[size], more = free, more || len(free) > 0
	}
	return stale, more
}

func (d *Device) pin(size int) (*Block, error) {
	bytes, err := d.driver.Pin(size)
	if err != nil {
		return nil, err
	}
	return &Block{At: Pointer(uintptr(unsafe.Pointer(&bytes[0]))), Bytes: bytes, size: size, free: func() { d.driver.Unpin(bytes) }}, nil
}

func (d *Device) allocSpare(size int) (*Block, error) {
	at, err := d.driver.Alloc(max(size, ownPage))
	if err != nil {
		return nil, err
	}
	d.spareBytes.Add(int64(max(size, ownPage)))
	return &Block{At: at, size: size, free: func() {
		_ = d.driver.Free(at) // if that fails, the memory has gone with its context
		d.spareBytes.Add(-int64(max(size, ownPage)))
	}}, nil
}

// Borrow returns pinned host memory of at least that size.
func (d *Device) Borrow(size int) (*Block, error) { return d.pinned.get(size) }

// Return undoes Borrow.
func (d *Device) Return(b *Block) { d.pinned.put(b) }

func wordsOf[T uint32 | uint64](bytes []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(bytes))), len(bytes)/int(unsafe.Sizeof(T(0))))
}
