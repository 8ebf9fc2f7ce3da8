package gpu

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// Copying is a kernel that is copying a list of pieces. Only one goroutine may use it at a time.
type Copying struct {
	list *CommandList // nil once the copy has ended
	err  error
}

const (
	// bytesPerBlock is about how much one thread block copies. Larger pieces are cut, so that they spread over the GPU.
	bytesPerBlock = 64 << 10
	// maxPiecesPerBlock is MOST_PIECES in cuda/kernels/blocks.cu.
	maxPiecesPerBlock = 64
	pieceWords        = int(unsafe.Sizeof(memory.Piece{})) / 8
)

// CopyPieces starts to copy pieces, whose sizes add up to bytes, between two buffers that this GPU can access.
// If one of the buffers lies in a mapping, that stays mapped until the kernel has ended. Otherwise mapping is nil.
func (d *Device) CopyPieces(dst, src Pointer, pieces []memory.Piece, bytes int, mapping *Mapping) (*Copying, error) {
	maxPieces := len(pieces) + bytes/bytesPerBlock
	job, words, err := d.newPiecesJob(pieceWords * maxPieces)
	if err != nil {
		return nil, err
	}
	job.count = cutPieces(unsafe.Slice((*memory.Piece)(unsafe.Pointer(&words[0])), maxPieces), pieces)
	job.bytes = bytes
	return job.launch(dst, src, mapping)
}

// piecesJob is a list of pieces in pinned memory, for one launch of the kernel.
type piecesJob struct {
	list         *CommandList
	at           Pointer
	count, bytes int
	form         uint64 // as cuda/kernels/blocks.cu describes it
}

// newPiecesJob returns a job, and that many words for the caller to write its pieces in.
func (d *Device) newPiecesJob(room int) (job piecesJob, words []uint64, err error) {
	if job.list, err = d.NewCommandList(d.copyStream, copyStreamSlot, room); err != nil {
		return job, nil, err
	}
	job.at, words = job.list.NewJob(room)
	return job, words, nil
}

// launch starts the kernel. It takes over the job's command list, even if it fails.
func (j *piecesJob) launch(dst, src Pointer, mapping *Mapping) (*Copying, error) {
	l := j.list
	j.list = nil
	if mapping != nil {
		mapping.Retain()
		l.Adopt(mapping)
	}
	perBlock := max(min(bytesPerBlock/max(j.bytes/j.count, 1), maxPiecesPerBlock, j.count/l.device.MaxBlocks()), 1)
	args := [5]uint64{uint64(dst), uint64(src), uint64(j.count), uint64(perBlock), j.form}
	l.Launch(Kernel{Family: BlocksFamily}, (j.count+perBlock-1)/perBlock, Launch{Job: j.at, Args: args})
	if err := l.Submit(); err != nil {
		l.Retire()
		return nil, err
	}
	l.device.ScheduleCleanup() // Done does not call the driver, so only a cleanup pass would notice that the GPU has broken
	return &Copying{list: l}, nil
}

// cutPieces writes pieces to out, cut to at most bytesPerBlock each, and returns how many it wrote.
func cutPieces(out, pieces []memory.Piece) (n int) {
	for _, p := range pieces {
		for p.Size > bytesPerBlock {
			out[n] = memory.Piece{Dst: p.Dst, Src: p.Src, Size: bytesPerBlock}
			n++
			p = memory.Piece{Dst: p.Dst + bytesPerBlock, Src: p.Src + bytesPerBlock, Size: p.Size - bytesPerBlock}
		}
		out[n] = p
		n++
	}
	return n
}

// Done reports whether all pieces have been copied. After an error nothing more will be. It does not call the driver.
func (c *Copying) Done() (bool, error) {
	if l := c.list; l != nil {
		if !l.drained() {
			c.err = l.device.Err()
			if c.err == nil {
				return false, nil
			}
		}
		c.list = nil
		l.Retire()
	}
	return c.err == nil, c.err
}

// Cancel returns once the kernel has ended. A kernel that has been launched cannot be stopped.
func (c *Copying) Cancel() {
	if c.list != nil {
		_ = c.list.Synchronize() // Done reports the error
		_, _ = c.Done()
	}
}
