package communicator

import (
	"errors"
	"log/slog"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// startEngine starts the planner and the progress engine. staging is nil if the rank is alone on its host.
func (c *Communicator) startEngine(tuning algo.Tuning, staging transport.Staging, doorbell transport.Doorbell) {
	c.planner = algo.NewPlanner(c.topology, c.rank, tuning)
	config := engine.Config{
		Rank: c.rank, Size: c.size, History: &c.history,
		Planner: enginePlanner{c}, Monitor: engineMonitor{c}, Connect: c.connect,
		Host: c.topology.HostOf(c.rank), Staging: staging, Doorbell: doorbell,
		System: progress.OS{}, WaitPolicy: c.waitPolicy(),
		CloseLimit: c.settings.Suspicion(), DeliveryLimit: min(c.settings.Silence, settings.RepairableSilence),
	}
	if len(config.Host) > 1 {
		config.Offers = c.shmFaults.Offers(c.segment.Offers(c.mappingReporter()), c.topology.Index(c.rank))
		config.MaxFastMessage = shm.MaxCopied(len(config.Host))
	}
	c.engine = engine.New(config)
}

// mappingReporter returns a function that logs why a peer's shareable memory goes through the staging buffer. It logs only the first
// shortage, as a warning, and the first other cause, which is in how the job is set up.
func (c *Communicator) mappingReporter() func(error) {
	logged := make(map[slog.Level]bool)
	return func(err error) {
		level := slog.LevelInfo
		if socket.OutOfDescriptors(err) || errors.Is(err, syscall.ENOMEM) {
			level = slog.LevelWarn
		}
		if !logged[level] {
			logged[level] = true
			c.settings.Log.Log(c.lifetime, level, "tutti: a peer's shareable memory cannot be mapped, so it is copied", "rank", c.rank, "error", err)
		}
	}
}

// stopEngine ends the operations in progress, and waits for peers to acknowledge what was sent.
func (c *Communicator) stopEngine() {
	if c.engine != nil {
		c.reportLaunched()
		c.engine.Close()
	}
}

// The numbers of the wait policy. The yield times are promised in docs/promises.md.
const (
	spinsOnOneHost   = 200 // some microseconds, in which a peer that has a CPU of its own usually arrives
	spinsAcrossHosts = 50  // fewer, because each may make a system call

	minYield               = 200 * time.Microsecond
	maxYield               = 4 * time.Millisecond
	maxYieldOversubscribed = 2 * time.Millisecond
)

// waitPolicy says how long the progress thread spins and yields before it sleeps.
func (c *Communicator) waitPolicy() progress.Policy {
	policy := progress.Policy{Spins: spinsOnOneHost, MinYield: minYield, MaxYield: maxYield}
	if len(c.topology.Hosts) > 1 {
		policy.Spins = spinsAcrossHosts
	}
	for rank := range c.peers {
		if rank != c.rank && c.peers[rank].Incarnation == wire.Self {
			policy.PeerInProcess = true
		}
	}
	if !c.peers.Oversubscribed(c.rank) {
		return policy
	}
	policy.Spins = 0 // the peer may well need this very CPU
	policy.MaxYield = maxYieldOversubscribed
	if c.peers[c.rank].Quota > 0 {
		policy.MaxYield = minYield // yielding uses up the cgroup's quota, which the peer may need
	}
	if cpu, sharers, among := c.peers.PreferredCPU(c.rank); among > 0 && !policy.PeerInProcess {
		policy.Preferred = &progress.PreferredCPU{CPU: cpu, Sharers: sharers, Among: among}
	}
	return policy
}

// enginePlanner implements engine.Planner. It logs each plan that package algo chooses.
type enginePlanner struct{ c *Communicator }

func (p enginePlanner) Plan(shape *operation.Shape) *plan.Plan {
	return p.logged(shape, p.c.planner.Plan(shape))
}

func (p enginePlanner) PlanZeroCopy(shape *operation.Shape, anyInPlace bool) *plan.Plan {
	return p.logged(shape, p.c.planner.PlanZeroCopy(shape, anyInPlace))
}

func (p enginePlanner) logged(shape *operation.Shape, chosen *plan.Plan) *plan.Plan {
	p.c.settings.Log.Debug("tutti: planned", "rank", p.c.rank, "operation", shape.Kind, "type", shape.Type,
		"count", shape.Count, "algorithm", chosen.Algorithm, "rounds", chosen.Rounds, "zerocopy", chosen.ZeroCopy)
	return chosen
}

// engineMonitor implements engine.Monitor.
type engineMonitor struct{ c *Communicator }

func (m engineMonitor) Broadcast(notice *failure.Notice) { m.c.monitor.Broadcast(notice) }
func (m engineMonitor) CheckMismatch() *failure.Notice   { return m.c.monitor.CheckMismatch() }

func (m engineMonitor) Stragglers(seq uint64) []int {
	return m.c.monitor.Stragglers(seq, monitor.StragglerQueryLimit)
}
