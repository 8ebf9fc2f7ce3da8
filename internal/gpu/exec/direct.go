package exec

import (
	"fmt"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// directState is how far the program of a direct collective or message has got.
type directState int

const (
	awaitingStream directState = iota // the stream has not reached the operation
	exchanging                        // the engine is moving the buffer descriptors
	awaitingKernel                    // this rank's kernel, if it has one, may run
	completing                        // the ranks are telling each other that the kernels have ended
)

// exportOptions say how a buffer is made accessible to another rank's kernel.
type exportOptions struct {
	ipc      bool // a kernel of another process needs the buffer
	source   bool // the kernel reads the buffer, so a bounce buffer must be filled first
	mustCopy bool // the buffer is overwritten before all of it has been read
}

// export returns the reference through which kernels reach a buffer. If another process needs the buffer and CUDA IPC
// cannot export it, or if it must be copied anyway, the reference is to a bounce buffer with the same layout.
func (b *batch) export(buf *buffer, options exportOptions) (gpu.Ref, error) {
	device := b.executor.device
	extent, _ := buf.measure()
	if extent == 0 || !options.ipc && !options.mustCopy {
		return localRef(buf.at), nil
	}
	if !options.mustCopy {
		if ref, err := device.Export(buf.allocation, buf.at); err == nil {
			return ref, nil
		}
	}
	bounce, err := b.list.BorrowBounce(extent)
	if err != nil {
		return gpu.Ref{}, err
	}
	if options.source {
		copyBlocks(b.list, bounce.At, buf.at, buf.blocks)
	}
	if !options.ipc {
		return localRef(bounce.At), nil
	}
	return device.ExportBase(bounce.At)
}

// localRef returns a reference that only this process can use.
func localRef(at gpu.Pointer) gpu.Ref { return gpu.Ref{Address: at, Base: at} }

// resolve returns this process's address for a peer's reference, and keeps it mapped for the batch's kernels.
// If the memory cannot be mapped, the batch fails.
func (b *batch) resolve(owner *peer, ref *gpu.Ref) gpu.Pointer {
	if owner == b.executor.self {
		return ref.Address
	}
	mapping, err := b.executor.mapPeer(owner, ref)
	if err != nil {
		b.fail(fmt.Errorf("cannot map a peer's buffer (TUTTI_CUDA_IPC=off does without): %w", err))
		return 0
	}
	b.list.Adopt(mapping)
	return mapping.Address(ref)
}
