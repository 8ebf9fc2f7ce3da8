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
	dst, src memory.View
	queue    gpu.Queue   // that of the caller's stream
	factorAt gpu.Pointer // where the factor of a ScaledSum is in device memory, or 0 if it is in Factor

	hasJobs bool        // it may give its batch's worker tasks
	factor  *uint64     // the pinned word into which the stream copies that factor
	plan    *cachedPlan // of a collective, unless what the other ranks say of their calls changes it

	// mappable says that a rank on the same GPU can use the buffers in place, through the references.
	mappable       bool
	dstRef, srcRef gpu.Ref
}

// CheckBuffers returns an error if a buffer is not in this GPU's memory.
func (x *Executor) CheckBuffers(buffers []Buffers) error {
	for i := range buffers {
		_, err := x.device.Locate(buffers[i].Dst)
		if err == nil {
			_, err = x.device.Locate(buffers[i].Src)
		}
		if x.isCallersFault(err) {
			return err
		}
	}
	return nil
}

// newBatch checks the buffers of a request's operations, unless they are known to be good, and returns their batch.
// It also marks the operations that can meet only those on device memory.
func (x *Executor) newBatch(mode submitMode, request *engine.Request, buffers []Buffers, located bool) (*batch, error) {
	if !located {
		if err := x.CheckBuffers(buffers); err != nil {
			return nil, err
		}
	}
	b := spareBatches.Get().(*batch)
	b.executor, b.mode = x, mode
	for op := range request.Ops {
		if op.Kind.PointToPoint() {
			op.Direct = x.localPeer(op.Peer) != nil
		} else {
			op.Direct = x.paths.allHaveGPUs && op.Kind.MovesData()
		}
		b.ops = append(b.ops, deviceOp{Checked: op.Checked, dst: buffers[len(b.ops)].Dst, src: buffers[len(b.ops)].Src})
	}
	return b, nil
}

func (op *deviceOp) dstAt() gpu.Pointer { return gpu.AddressOf(op.dst) }
func (op *deviceOp) srcAt() gpu.Pointer { return gpu.AddressOf(op.src) }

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
