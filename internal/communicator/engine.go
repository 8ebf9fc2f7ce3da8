package communicator

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// startEngine starts the planner and the progress engine. staging is nil if the rank is alone on its host.
func (c *Communicator) startEngine(tuning algo.Tuning, staging transport.Staging, doorbell transport.Doorbell) {
	c.planner = algo.NewPlanner(c.topology, c.rank, tuning)
	config := engine.Config{
		World: engineWorld{c}, Rank: c.rank, Size: c.size, History: &c.history,
		Host: c.topology.HostOf(c.rank), Staging: staging, Doorbell: doorbell, Patience: c.waitPolicy(),
		CloseLimit: c.settings.Suspicion(), DeliveryLimit: min(c.settings.Silence, settings.RepairableSilence),
	}
	if len(config.Host) > 1 {
		config.Passed = shm.MaxCopied(len(config.Host))
	}
	c.engine = engine.New(config)
}

// stopEngine ends the operations in progress, and waits for peers to acknowledge what was sent.
func (c *Communicator) stopEngine() {
	if c.engine != nil {
		c.engine.Close()
	}
}

// waitPolicy says how long the progress thread spins and yields before it sleeps.
func (c *Communicator) waitPolicy() engine.Patience {
	p := engine.Patience{Spins: 200, Least: 200 * time.Microsecond, Most: 4 * time.Millisecond}
	if len(c.topology.Hosts) > 1 {
		p.Spins = 50 // each may be a system call
	}
	for rank := range c.peers {
		p.Goroutine = p.Goroutine || rank != c.rank && c.peers[rank].Incarnation == wire.Self
	}
	if c.peers.Oversubscribed(c.rank) {
		p.Spins, p.Most = 0, 2*time.Millisecond // the peer may well need this very core
		if c.peers[c.rank].Quota > 0 {
			p.Most = p.Least // or the time that yielding uses up
		}
		if core, sharers, among := c.peers.PreferredCPU(c.rank); among > 0 && !p.Goroutine {
			p.Home = &engine.Home{Core: core, Sharers: sharers, Among: among}
		}
	}
	return p
}

// engineWorld is the engine's view of the rest of the communicator. It implements engine.World.
type engineWorld struct{ c *Communicator }

func (w engineWorld) Plan(shape *operation.Shape) *plan.Plan {
	p := w.c.planner.Plan(shape)
	w.c.settings.Log.Debug("tutti: planned", "rank", w.c.rank, "operation", shape.Kind, "type", shape.Type,
		"count", shape.Count, "algorithm", p.Algorithm, "rounds", p.Rounds)
	return p
}

func (w engineWorld) Connect(peers []int)            { w.c.connect(peers) }
func (w engineWorld) Share(notice *failure.Notice)   { w.c.monitor.Broadcast(notice) }
func (w engineWorld) CheckMismatch() *failure.Notice { return w.c.monitor.CheckMismatch() }

func (w engineWorld) Stragglers(seq uint64) []int {
	return w.c.monitor.Stragglers(seq, monitor.StragglerQueryLimit)
}
