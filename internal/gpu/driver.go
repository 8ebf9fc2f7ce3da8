package gpu

import "errors"

// Pointer is an address as the GPU sees it.
type Pointer uint64

// Stream is a CUDA stream's handle.
type Stream uintptr

// Event is a CUDA event's handle.
type Event uintptr

// Capture identifies one capture of a CUDA graph. It is 0 for a stream that is not being captured.
type Capture uint64

// Handle is a CUDA IPC handle, with which another process can map an allocation.
type Handle [64]byte

// Identity tells a GPU, and the process that uses it, from all others.
type Identity struct {
	Process uint64   // the process's random incarnation
	GPU     [16]byte // the GPU's UUID
	Ordinal int64    // the GPU's number within the process
}

// Allocation describes one allocation of device memory.
type Allocation struct {
	ID   uint64 // never used again in this process, although Base may be
	Base Pointer
	Size int
}

// ErrReset is the error of a driver whose GPU the program has reset.
var ErrReset = errors.New("the program has reset the GPU")

// ErrNotOnDevice is the error of Locate for an address that is in no GPU's memory.
var ErrNotOnDevice = errors.New("it is not device memory, or it has been freed")

// Driver is the part of the CUDA driver API that tutti uses, bound to one GPU. It is safe for concurrent use.
//
// Free, Unpin, Unregister and Unmap wait for all of the GPU's streams. Alloc, Pin and Register wait for any thread
// that is blocked in one of those four, in a synchronous copy, or on a full stream. No method spoils another thread's capture.
type Driver interface {
	Identity() Identity
	// MaxBlocks returns how many thread blocks of the small kernels the GPU runs at once.
	MaxBlocks() int

	Alloc(size int) (Pointer, error)
	Free(Pointer) error
	// Locate returns the allocation that contains an address. It fails unless the address is in this GPU's memory.
	Locate(Pointer) (Allocation, error)

	// Pin allocates pinned host memory, which has the same address on the GPU.
	Pin(size int) ([]byte, error)
	Unpin([]byte)
	// IsPinned reports whether an address is in host memory that anyone has pinned or registered.
	IsPinned(Pointer) bool
	// Register makes existing host memory accessible to the GPU, and returns its address there.
	Register([]byte) (Pointer, error)
	Unregister([]byte)

	// Export, Map and Unmap get, open and close an IPC handle.
	Export(base Pointer) (Handle, error)
	Map(*Handle) (Pointer, error)
	Unmap(Pointer)
	// EnablePeerAccess makes the memory of another of this process's GPUs accessible to this one.
	EnablePeerAccess(ordinal int) error

	// Attachment returns the GPU's PCI address, and whether what an adapter writes to its memory needs a flush.
	Attachment() (pciAddress string, needsFlush bool)
	// ExportDmabuf returns a dmabuf file of whole host pages of device memory. The caller closes it.
	ExportDmabuf(at Pointer, size int) (fd int, err error)

	// NewStream returns a stream that does not synchronize with the default stream. Only Open calls it.
	NewStream() (Stream, error)
	// Inspect returns an error if commands cannot be queued on a caller's stream, and otherwise the capture that it is in.
	Inspect(Stream) (Capture, error)
	// OnGraphDestroyed is as in Device.
	OnGraphDestroyed(Stream, func()) error
	NewEvent() (Event, error)
	DestroyEvent(Event)
	// Reached reports whether the last recording of an event has happened, or the GPU has broken.
	Reached(Event) bool
	// Submit queues commands on a stream. It blocks while the stream is full.
	Submit(Stream, []Command) error
	// Order makes the stream then wait for all that has been queued on first so far.
	Order(first, then Stream) error
	// Check returns the sticky error that has broken the GPU, if there is one.
	Check(Stream) error
}

// CommandKind says what a command does.
type CommandKind uint8

// The kinds of command.
const (
	WriteValue    CommandKind = iota // store Value in the word at Dst
	WaitValue                        // wait until the word at Src is at least Value
	WaitWideValue                    // the same for a word of 64 bits
	Memcpy                           // copy Size bytes from Src to Dst
	LaunchKernel                     // run Kernel in Size thread blocks, with Lockstep as its argument if that is set, or else Launch
	RecordEvent                      // record Event
	WaitEvent                        // wait for the last recording of Event
)

// Command is one entry in a stream.
type Command struct {
	Kind     CommandKind
	External bool // in a capture, the command on Event becomes a node that acts at each launch of the graph, and not an edge
	Value    uint32
	Dst, Src Pointer
	Size     int
	Event    Event
	Kernel   Kernel
	Launch   Launch
	Lockstep *Lockstep
}
