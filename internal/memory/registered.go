package memory

import (
	"slices"
	"sort"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Registered is memory whose owner keeps it mapped until Deregister, so that network adapters may pin it and use it in place.
// Registering pins nothing. An adapter pins what it needs when it first needs it, and lets go in Deregister.
//
// Any other memory may be unmapped and mapped again at the same address, after which an adapter would use the old pages.
type Registered struct {
	// Bytes must not be read or written by the CPU if GPU is set.
	Bytes []byte
	GPU   *GPU
	// Dmabuf is the export of device memory, or nil. NoDmabuf then says why the driver gave none.
	Dmabuf   *Dmabuf
	NoDmabuf error
	// Whole says that an adapter is to pin all of the memory at once, under one key.
	Whole bool

	mu           sync.Mutex // guards the rest
	unpins       []func()
	deregistered bool
}

// Dmabuf is a file that stands for device memory, which starts at Offset within it.
type Dmabuf struct{ FD, Offset int }

// GPU is what a network adapter needs to know of a GPU.
type GPU struct {
	PCIAddress string
	// NeedsFlush says that kernels may not see what an adapter has written until that adapter has read from the GPU.
	NeedsFlush bool

	// Sample is two words of device memory on which adapters test their access. The first always holds Mark.
	// Whoever holds SampleMu may write the second.
	Sample   *Registered
	Mark     uint64
	SampleMu sync.Mutex
}

// published holds the memory that Lookup finds, by falling address.
var published struct {
	sync.RWMutex
	all []*Registered
}

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// firstAtOrBelow returns the index of the nearest published memory that starts at or below an address.
func firstAtOrBelow(address uintptr) int {
	return sort.Search(len(published.all), func(i int) bool { return addressOf(published.all[i].Bytes) <= address })
}

// Register registers host memory, and publishes it.
func Register(bytes []byte) *Registered {
	r := &Registered{Bytes: bytes}
	r.Publish()
	return r
}

// Publish lets Lookup find the memory, and so lets every link of the process use it in place.
func (r *Registered) Publish() {
	published.Lock()
	defer published.Unlock()
	published.all = slices.Insert(published.all, firstAtOrBelow(addressOf(r.Bytes)), r)
}

// Lookup returns the published memory in which a buffer lies, or nil. Where two overlap, it may miss the one that starts first.
func Lookup(buffer []byte) *Registered {
	published.RLock()
	defer published.RUnlock()
	i := firstAtOrBelow(addressOf(buffer))
	if i == len(published.all) || published.all[i].Offset(buffer)+len(buffer) > len(published.all[i].Bytes) {
		return nil
	}
	return published.all[i]
}

// Offset returns the distance in bytes from the start of the memory to that of a buffer.
func (r *Registered) Offset(buffer []byte) int { return int(addressOf(buffer) - addressOf(r.Bytes)) }

// OnDeregister has Deregister call unpin. It reports false if it is too late for that.
func (r *Registered) OnDeregister(unpin func()) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.deregistered {
		r.unpins = append(r.unpins, unpin)
	}
	return !r.deregistered
}

// Deregister returns once no adapter can reach the memory. It may be called again, and on nil.
func (r *Registered) Deregister() {
	if r == nil {
		return
	}
	r.unpublish()
	r.mu.Lock()
	unpins, again := r.unpins, r.deregistered
	r.unpins, r.deregistered = nil, true
	r.mu.Unlock()
	for _, unpin := range unpins {
		unpin()
	}
	if r.Dmabuf != nil && !again {
		_ = unix.Close(r.Dmabuf.FD)
	}
}

func (r *Registered) unpublish() {
	published.Lock()
	defer published.Unlock()
	start := addressOf(r.Bytes)
	for i := firstAtOrBelow(start); i < len(published.all) && addressOf(published.all[i].Bytes) == start; i++ {
		if published.all[i] == r {
			published.all = slices.Delete(published.all, i, i+1)
			return
		}
	}
}
