package exec

import (
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Buffers are the buffers of one operation on this rank. One that the rank does not use is the zero View.
type Buffers struct{ Dst, Src memory.View }

// deviceOp is an operation together with all that is settled when it is queued. It does not change once its batch is built.
type deviceOp struct {
	operation.Checked
	dst, src buffer
	factorAt gpu.Pointer // where the factor of a ScaledSum is in device memory, or 0 if it is in Factor

	factor *uint64     // the pinned word into which the stream copies that factor
	plan   *cachedPlan // of a collective that does not go by the mapped algorithm

	// mappable says that a rank on the same GPU can use the buffers in place, through the references.
	mappable       bool
	dstRef, srcRef gpu.Ref
}

// buffer is the destination or the source of an operation.
type buffer struct {
	at         gpu.Pointer
	allocation gpu.Allocation // zero if the buffer is empty
}

// locateAll checks the buffers of a request's operations, and finds their allocations.
// It also marks the operations that can meet only those on device memory.
func (x *Executor) locateAll(request *engine.Request, buffers []Buffers) ([]deviceOp, error) {
	ops := make([]deviceOp, len(buffers))
	i := 0
	for op := range request.Ops {
		if op.Kind.PointToPoint() {
			op.Direct = x.localPeer(op.Peer) != nil
		} else {
			op.Direct = x.paths.allHaveGPUs && op.Kind.MovesData()
		}
		ops[i].Checked = op.Checked
		if err := x.locate(&ops[i], &buffers[i]); x.isCallersFault(err) {
			return nil, err
		}
		i++
	}
	return ops, nil
}

func (x *Executor) locate(op *deviceOp, buffers *Buffers) (err error) {
	op.dst.at, op.src.at = gpu.AddressOf(buffers.Dst), gpu.AddressOf(buffers.Src)
	if op.dst.allocation, err = x.device.Locate(buffers.Dst); err != nil {
		return err
	}
	op.src.allocation, err = x.device.Locate(buffers.Src)
	return err
}

// isCallersFault reports whether the driver has refused an argument because it is bad. A broken GPU refuses good ones too,
// and that must fail the communicator, so that the peers learn of it.
func (x *Executor) isCallersFault(err error) bool { return err != nil && x.device.Check() == nil }

// countBytes returns the size of a call's Count elements.
func countBytes(c *operation.Call) int { return int(c.Count) * c.Type.Size() }

// largerBufferBytes returns the size of a call's larger buffer, on a rank that has both. It is 0 for a pairwise call.
func largerBufferBytes(c *operation.Call, ranks int) int {
	if dst, src := c.Kind.Roles(true); !c.Kind.Vector() && (dst == operation.Blocked || src == operation.Blocked) {
		return ranks * countBytes(c)
	}
	return countBytes(c)
}

func divideUp(a, b int) int { return (a + b - 1) / b }
