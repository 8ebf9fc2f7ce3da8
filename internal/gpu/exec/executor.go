package exec

import (
	"errors"
	"log/slog"
	"sync"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Config describes a rank and its communicator.
type Config struct {
	Rank, Size int
	Host       []int    // the ranks that share memory with this one, itself included, in rising order
	PeerInfos  [][]byte // the encoded gpu.PeerInfo of each rank in Host; empty for one that cannot share device memory

	// SharedState returns the zeroed shared memory that is set aside for the rank Host[index]. It is nil if the rank is alone.
	SharedState func(index int) unsafe.Pointer
	// Release unmaps that memory. The executor calls it once after Close, when no kernel can read the memory any more.
	Release func()

	Failure func() *failure.Notice      // returns the communicator's failure, or nil
	Fail    func(*failure.Notice)       // fails the communicator
	Explain func(*failure.Notice) error // words a failure for the log
	Silence time.Duration               // the silence limit
	Log     *slog.Logger

	// Transactional says that the program uses no result until the ranks have agreed that nothing failed.
	// A failure then holds no stream.
	Transactional bool
}

// Executor runs the operations of one rank of one communicator on a device.
type Executor struct {
	config Config
	device *gpu.Device
	peers  []*peer // the ranks in config.Host
	self   *peer

	// These fields are written while the communicator is made, and are constant once operations run.
	needsAbortFlag bool  // another rank's kernels may touch this rank's buffers, and the other way round
	peerAccess     bool  // all ranks have agreed that they can map the memory of the others on their host
	launchers      []int // the first rank on each GPU; nil unless collectives are direct

	mode     modeLock
	submitMu sync.Mutex // held while a call goes to the engine and to its stream, so that both see the same order
	holds    holds

	abortFlagMu sync.Mutex  // held to register or unregister the abort flag
	abortFlag   gpu.Pointer // 0 until the flag has been registered, and then constant

	mu     sync.Mutex // guards closed, and each peer's mappings and freesSeen
	closed bool

	// These fields belong to the progress thread.
	kernelsAborted bool // abortKernels has run
	messages       int  // the direct messages that have begun
}

// New returns an executor that stages all it exchanges with other ranks, until EnablePeerAccess is called.
func New(device *gpu.Device, config Config) *Executor {
	x := &Executor{config: config, device: device}
	for i, rank := range config.Host {
		p := &peer{mappings: make(map[uint64]*gpu.Mapping)}
		p.PeerInfo, p.hasGPU = gpu.DecodePeerInfo(config.PeerInfos[i])
		if config.SharedState != nil {
			p.shared = (*sharedState)(config.SharedState(i))
		}
		if rank == config.Rank {
			p.Identity = device.Identity()
			x.self = p
		}
		x.peers = append(x.peers, p)
	}
	if config.Size == 1 {
		x.launchers = []int{0}
	}
	device.Attach(x)
	return x
}

// Close releases the held streams, and reports whether there were any. It frees the rest in the background.
// The communicator's engine must have closed.
func (x *Executor) Close() (held bool) {
	held = x.ReleaseStreams()
	x.mu.Lock()
	x.closed = true
	x.mu.Unlock()
	if x.self.shared != nil {
		x.self.shared.closed.Store(true)
	}
	x.ReleaseMappings()
	x.device.Detach(x)
	if !x.needsAbortFlag {
		x.config.Release()
		return held
	}
	x.device.Defer(x.releaseAbortFlag) // a kernel that is still queued will read the flag
	return held
}

func (x *Executor) isClosed() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.closed
}

// checkUsable returns an error if the communicator has ended or the GPU has broken.
func (x *Executor) checkUsable() error {
	if x.config.Failure() != nil || x.isClosed() {
		return errors.New("the communicator has ended")
	}
	return x.device.Err()
}

// gpuFailure returns the notice that blames this rank's GPU for an error.
func (x *Executor) gpuFailure(err error) *failure.Notice {
	return &failure.Notice{Cause: failure.GPUFailed, Rank: x.config.Rank, Detail: err.Error()}
}
