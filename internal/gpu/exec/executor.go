package exec

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Config describes a rank and its communicator.
type Config struct {
	Rank     int
	Topology *topo.Topology
	Peers    topo.PeerTable
	Planner  *algo.Planner

	// SharedState returns the zeroed shared memory that is set aside for a rank of this host, by its local rank.
	// It is nil if the rank is alone.
	SharedState func(index int) unsafe.Pointer
	// Release unmaps that memory. The executor calls it once after Close, when no kernel can read the memory any more.
	Release func()

	Failure func() *failure.Notice      // returns the communicator's failure, or nil
	Fail    func(*failure.Notice)       // fails the communicator
	Explain func(*failure.Notice) error // words a failure for the log
	Silence time.Duration               // how long a peer may be silent before it is suspected
	Log     *slog.Logger

	// These are the engine's.
	Start  func(context.Context, *engine.Request, time.Duration)
	Follow func(engine.Replayer)

	// ReachesGPU reports whether the rank's adapters can use the GPU's memory in place. It may take some milliseconds.
	// ReachDevice reports whether the links to some peers can use some of that memory, as they are now.
	ReachesGPU  func() bool
	ReachDevice func(peers []int, device []byte) bool

	// Transactional says that the program uses no result until the ranks have agreed that nothing failed.
	// A failure then holds no stream.
	Transactional bool
}

// Executor runs the operations of one rank of one communicator on a device.
type Executor struct {
	config Config
	device *gpu.Device
	peers  []*peer // the ranks of this host, by local rank
	self   *peer
	paths  paths // written while the communicator is made, and constant once operations run

	plans    planCache
	memory   fixedMemory
	graphs   graphs
	launched launched
	backlog  backlog
	mode     modeLock
	holds    holds

	hostCollectives atomic.Uint32 // the collectives on host memory that have been submitted, apart from barriers
	inLockstep      atomic.Bool   // the windows are ready for the fast path; set by the progress thread
	users           atomic.Int32  // one until Close, and one for each graph; the last frees the executor's memory

	submitMu sync.Mutex                   // held while a call goes to the engine and to its stream, so that both see the same order
	sequence atomic.Pointer[gpu.Sequence] // orders the collectives on their streams; nil until the first call on a stream

	registerMu   sync.Mutex  // held to register or unregister the shared state
	mustRegister bool        // kernels need the shared state, and it has not been released
	sharedAt     gpu.Pointer // the shared state as kernels see it; 0 until it has been registered, and then constant

	mu     sync.Mutex // guards closed, and the fields of each peer that say so
	closed bool

	// These fields belong to the progress thread.
	ticks          [tickCounts]uint32 // those of the collectives that have ended
	awaited        []int              // room for Turn.Awaited
	descriptors    descriptors        // of the running collective
	addresses      addresses          // likewise
	task           gpu.Task           // room for the task that is being encoded
	kernelsAborted bool               // abortKernels has run
	messages       int                // the messages within the host that have been offered
}

// New returns an executor that exchanges all data through host memory, until EnablePeerAccess is called.
func New(device *gpu.Device, config Config) *Executor {
	x := &Executor{config: config, device: device}
	x.users.Store(1)
	for i, rank := range config.Topology.HostOf(config.Rank) {
		p := &peer{rank: rank, mappings: make(map[uint64]*gpu.Mapping)}
		p.PeerInfo, _ = gpu.DecodePeerInfo(config.Peers[rank].GPU)
		if config.SharedState != nil {
			p.shared = (*sharedState)(config.SharedState(i))
		}
		if rank == config.Rank {
			x.self = p
		}
		x.peers = append(x.peers, p)
	}
	x.paths = x.pathsWithoutPeerAccess()
	x.plans.withinHost = config.Planner.WithinHost()
	device.Attach(x)
	return x
}

func (x *Executor) size() int { return x.config.Topology.Size() }

// NoteHostCollective counts a collective that moves data in host memory. It must be called before that is started.
func (x *Executor) NoteHostCollective() {
	count := x.hostCollectives.Add(1)
	if !x.paths.lockstep {
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	if !x.closed { // otherwise the shared state may be gone
		x.self.shared.control.HostCollectives.Store(count)
	}
}

// Close releases the held streams, and reports whether there were any. It frees the rest in the background,
// once no graph needs it. The communicator's engine must have closed.
func (x *Executor) Close() (held bool) {
	x.awaitReaders()
	held = x.ReleaseStreams()
	x.mu.Lock()
	x.closed = true
	x.mu.Unlock()
	if x.self.shared != nil {
		x.self.shared.closed.Store(true)
	}
	x.ReleaseMappings()
	x.device.Detach(x)
	x.dropUser()
	return held
}

// addUser keeps the executor's memory from being freed, unless it has closed.
func (x *Executor) addUser() error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed {
		return errEnded
	}
	x.users.Add(1)
	return nil
}

func (x *Executor) dropUser() {
	if x.users.Add(-1) == 0 {
		x.device.Defer(x.free) // a kernel that is still queued will use the memory
	}
}

// free runs as a deferred free.
func (x *Executor) free() {
	x.unregisterSharedState() // which waits for the GPU's kernels
	x.freeMemory()
	if sequence := x.sequence.Load(); sequence != nil {
		sequence.Destroy()
	}
	x.config.Release()
}

func (x *Executor) isClosed() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.closed
}

var errEnded = errors.New("the communicator has ended")

// checkUsable returns an error if the communicator has ended or the GPU has broken.
func (x *Executor) checkUsable() error {
	if x.config.Failure() != nil || x.isClosed() {
		return errEnded
	}
	return x.device.Err()
}

// gpuFailure returns the notice that blames this rank's GPU for an error.
func (x *Executor) gpuFailure(err error) *failure.Notice {
	return &failure.Notice{Cause: failure.GPUFailed, Rank: x.config.Rank, Detail: err.Error()}
}

// wait returns the turn of a program that cannot go on: it is to be asked again, unless the GPU has broken.
func (x *Executor) wait() engine.Turn { return x.failOr(x.device.Err()) }

// failOr returns the turn that fails with an error of the GPU's, or that asks again if there is none.
func (x *Executor) failOr(err error) engine.Turn {
	if err != nil {
		return engine.Turn{Failure: x.gpuFailure(err)}
	}
	return engine.Turn{}
}
