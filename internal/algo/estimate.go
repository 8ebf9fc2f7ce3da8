package algo

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// Estimate returns the cost model's time for a valid collective. It is for reports to users, and no plan depends on it.
func (p *Planner) Estimate(shape *operation.Shape) time.Duration {
	b := p.newBuilder(shape)
	c := &collectives[shape.Kind]
	chosen := c.cheapest(b, p.tuning.Algorithm)
	if !c.costOmitsStaging {
		return time.Duration(chosen.cost(b))
	}
	cost := b.stagingTime(b.totalBytes())
	if len(b.Hosts) > 1 {
		cost += chosen.cost(b)
	}
	return time.Duration(cost)
}

// EstimateMessage returns the cost model's time for a Send or Recv of size bytes.
func (p *Planner) EstimateMessage(peer, size int) time.Duration {
	b := builder{Topology: p.topology, rank: p.rank}
	latency, work := b.messageTime(peer, size)
	return time.Duration(latency + work)
}
