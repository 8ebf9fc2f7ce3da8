package main

// #include "core.h"
import "C"

import (
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// preMulSum is a reduction that a program has made.
type preMulSum struct {
	typ      elem.Type
	factor   float64
	scalar   unsafe.Pointer // if it is read for each operation
	onDevice bool
}

// lastReduction numbers the reductions that the program makes, across all communicators.
var lastReduction atomic.Uint32

var (
	ncclReductions = [...]reduce.Op{
		C.ncclSum: reduce.Sum, C.ncclProd: reduce.Prod, C.ncclMax: reduce.Max, C.ncclMin: reduce.Min, C.ncclAvg: reduce.Avg,
	}
	bitwiseReductions = [...]reduce.Op{reduce.And, reduce.Or, reduce.Xor} // from tuttiAnd on
)

// unquantize splits what tuttiRedOpQuantize has made. It returns any other reduction as it is.
func unquantize(op C.ncclRedOp_t) (exact C.ncclRedOp_t, how operation.Quantization) {
	if op&^(C.FOUR_BITS|C.FEEDBACK|C.EXACT_MASK) != C.QUANTIZED {
		return op, how
	}
	how = operation.Quantization{Bits: 8, Feedback: op&C.FEEDBACK != 0}
	if op&C.FOUR_BITS != 0 {
		how.Bits = 4
	}
	exact = op & C.EXACT_MASK
	if exact == C.SCALED_SUM_STAND_IN {
		exact = C.tuttiScaledSum
	}
	return exact, how
}

// reduction returns what an exact ncclRedOp_t stands for.
// factorAt is 0 unless the factor is to be read from device memory.
func (c *comm) reduction(op C.ncclRedOp_t, typ elem.Type) (r operation.Reduction, factorAt gpu.Pointer, err error) {
	switch {
	case op < C.ncclNumOps:
		return operation.Reduction(ncclReductions[op]), 0, nil
	case op >= C.tuttiAnd && op <= C.tuttiXor:
		return operation.Reduction(bitwiseReductions[op-C.tuttiAnd]), 0, nil
	}
	c.mu.Lock()
	made := c.reductions[op]
	c.mu.Unlock()
	switch {
	case made == nil:
		return 0, 0, invalid("this communicator has no reduction %d", op)
	case made.typ != typ:
		return 0, 0, invalid("the reduction was made for %v, and not for %v", made.typ, typ)
	case made.onDevice:
		return operation.ScaledSum(1), gpu.Pointer(uintptr(made.scalar)), nil
	case made.scalar != nil:
		return operation.ScaledSum(reduce.Value(made.scalar, typ)), 0, nil
	}
	return operation.ScaledSum(made.factor), 0, nil
}

//export coreCreateReduction
func coreCreateReduction(
	self *C.caller, handle C.uintptr_t, op *C.ncclRedOp_t, scalar unsafe.Pointer, datatype, residence C.int,
) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		typ, err := elementType(datatype)
		made := &preMulSum{typ: typ}
		switch {
		case err != nil:
			return err
		case op == nil || scalar == nil:
			return invalid("op or scalar is NULL")
		case residence == C.ncclScalarHostImmediate:
			made.factor = reduce.Value(scalar, typ)
		case residence == C.ncclScalarDevice:
			made.scalar = scalar
			_, made.onDevice = cuda.OrdinalOf(scalar)
		default:
			return invalid("there is no residence %d", residence)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.reductions == nil {
			c.reductions = make(map[C.ncclRedOp_t]*preMulSum)
		}
		*op = c.unusedReduction()
		c.reductions[*op] = made
		return nil
	})
}

// unusedReduction returns a code that is small enough to be quantised. The caller holds the lock.
func (c *comm) unusedReduction() C.ncclRedOp_t {
	for {
		op := C.ncclRedOp_t(lastReduction.Add(1) & C.EXACT_MASK)
		if op > C.ncclNumOps && c.reductions[op] == nil {
			return op
		}
	}
}

//export coreDestroyReduction
func coreDestroyReduction(self *C.caller, handle C.uintptr_t, op C.ncclRedOp_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.reductions[op] == nil {
			return invalid("this communicator has made no reduction %d", op)
		}
		delete(c.reductions, op)
		return nil
	})
}
