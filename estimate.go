package tutti

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

func init() {
	operation.Estimate = func(comm, op any) (time.Duration, error) { return comm.(*Comm).estimate(op.(Op).op) }
}

// estimate returns the cost model's time for an operation, as if its buffers were in host memory.
func (c *Comm) estimate(op operation.Op) (time.Duration, error) {
	var checked operation.Checked
	err := op.Check(c.rank, c.size, &checked)
	if err != nil {
		return 0, invalid(op.Kind.String(), err)
	}
	if op.Kind.PointToPoint() {
		return c.node.planner.EstimateMessage(checked.Peer, int(checked.Count)*checked.Type.Size()), nil
	}
	return c.node.planner.Estimate(&checked.Shape), nil
}
