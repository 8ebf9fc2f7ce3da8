// Package gpu is the host's part in operations and transfers on device memory. It knows CUDA only as a Driver.
//
// A stream that waits for a peer can hold up every other launch in its process: the application's next
// synchronous copy, free or first launch of a kernel takes a lock and waits for it. So all that an operation
// needs of a stream is queued at once, by its caller, as a script. From then on the host only reads and writes
// words of pinned memory, and maps peers' memory, which that lock does not cover. What is not known when a
// kernel is queued, such as where the peers' buffers are, the kernel reads from host memory when it runs.
package gpu

import (
	"errors"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// Pointer is an address as the GPU sees it.
type Pointer uint64

// Stream is a CUDA stream's handle.
type Stream uintptr

// Handle lets another process map an allocation.
type Handle [64]byte

// Identity tells a GPU, and the process that uses it, from all others.
type Identity struct {
	Process uint64
	GPU     [16]byte
	Ordinal int64 // within the process
}

// Allocation is what a driver knows of the memory around an address.
type Allocation struct {
	ID   uint64 // never used again in this process
	Base Pointer
	Size int
}

// ErrReset is the error of a driver whose GPU the program has reset.
var ErrReset = errors.New("the program has reset the GPU")

// Driver is one GPU. It is safe for concurrent use. Free, Unpin, Unregister and Unmap wait for all of its streams.
// Alloc, Pin and Register wait for any thread that is blocked in those, in a synchronous copy, or on a full stream.
type Driver interface {
	Identity() Identity
	// Width is how many blocks of threads run at once.
	Width() int

	Alloc(size int) (Pointer, error)
	Free(Pointer) error
	// Locate fails unless an address is in this GPU's memory.
	Locate(Pointer) (Allocation, error)

	// Pin returns host memory that has the same address on the GPU.
	Pin(size int) ([]byte, error)
	Unpin([]byte)
	// IsPinned reports whether an address is in host memory that anyone has pinned or registered.
	IsPinned(Pointer) bool
	// Register opens other host memory to the GPU.
	Register([]byte) (Pointer, error)
	Unregister([]byte)

	Export(base Pointer) (Handle, error)
	Map(*Handle) (Pointer, error)
	Unmap(Pointer)
	// Reach opens the memory of another of this process's GPUs.
	Reach(ordinal int) error

	// NewStream returns one that waits for no other. Only Open calls it.
	NewStream() (Stream, error)
	// Accepts says why commands cannot be queued on a caller's stream, if they cannot.
	Accepts(Stream) error
	Submit(Stream, []Command) error
	// Order has one stream wait for what another has been given so far.
	Order(first, then Stream) error
	// Check returns the error that has broken the GPU, if any has.
	Check(Stream) error
}

// Verb is what a command does.
type Verb uint8

// The verbs.
const (
	Mark  Verb = iota // store Value at Dst
	Await             // wait until the word at Src has reached Value
	Copy              // Size bytes from Src to Dst
	Run               // Kernel, in Size blocks, with Launch
)

// Command is one entry in a stream.
type Command struct {
	Verb     Verb
	Value    uint32
	Dst, Src Pointer
	Size     int
	Kernel   Kernel
	Launch   Launch
}

// Family is a group of kernels that are loaded together.
type Family uint8

// The families.
const (
	ReduceFamily Family = iota
	ScaleFamily
	CopyFamily
	BlocksFamily
	Families
)

func (f Family) String() string { return [Families]string{"reduce", "scale", "copy", "blocks"}[f] }

// Kernel names one.
type Kernel struct {
	Family Family
	Type   elem.Type // of a reduction
}

// Kernels returns a family's.
func (f Family) Kernels() (kernels []Kernel) {
	if f != ReduceFamily {
		return []Kernel{{Family: f}}
	}
	for t := elem.None + 1; t < elem.Limit; t++ {
		kernels = append(kernels, Kernel{f, t})
	}
	return kernels
}

func (k Kernel) String() string {
	if k.Family == ReduceFamily {
		return "reduce_" + k.Type.String()
	}
	return k.Family.String()
}

// Launch is the one argument of every kernel. cuda/kernels/launch.cuh explains it.
type Launch struct {
	Job, Gate, Mark         Pointer
	Words, Ticket, Value, _ uint32
	Args                    [5]uint64
}

// These are the same in the kernels.
const (
	Threads = 256
	tickets = 1000
)
