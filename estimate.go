package tutti

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/engine"
)

func init() {
	call.Estimate = func(comm, op any) (time.Duration, error) { return comm.(*Comm).estimate(op.(Op)) }
}

// estimate returns the cost model's time for an operation, as if its buffers were in host memory.
func (c *Comm) estimate(op Op) (time.Duration, error) {
	var checked engine.Op
	err := c.check(&op, &checked)
	if err != nil {
		return 0, invalid(op.kind.String(), err)
	}
	if op.kind.Tagged() {
		return c.node.planner.EstimateMessage(checked.Peer, int(checked.Count)*checked.Type.Size()), nil
	}
	return c.node.planner.Estimate(&checked.Shape), nil
}
