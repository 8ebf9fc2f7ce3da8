package operation

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Call holds the arguments that must be the same on every rank.
type Call struct {
	Kind Kind
	Type elem.Type
	Op   reduce.Op
	// Direct marks a call on device memory that can meet only calls on device memory.
	Direct bool
	Quantization
	Root  int16
	Count int64 // elements per rank; for AllGatherV and ReduceScatterV, of all ranks
}

// Record is a call in its place among a communicator's calls.
type Record struct {
	Call
	// Seq counts from 1. Collectives and tagged messages are numbered apart.
	Seq uint64
	// Digest covers a collective, its per-rank counts and every collective
	// before it. For a tagged message it is the tag.
	Digest uint64
}

func (r Record) String() string {
	var arguments []string
	switch {
	case r.Kind == Barrier || r.Kind == Agree:
	case r.Kind.Pairwise() && r.Count == 0:
		arguments = append(arguments, r.Type.String())
	default:
		arguments = append(arguments, fmt.Sprintf("%d %v", r.Count, r.Type))
	}
	if r.Kind.Reduces() {
		arguments = append(arguments, r.Op.String())
	}
	if !r.Exact() {
		arguments = append(arguments, r.describe())
	}
	if r.Kind.Rooted() {
		arguments = append(arguments, fmt.Sprintf("root %d", r.Root))
	}
	if r.Kind.PointToPoint() {
		arguments = append(arguments, fmt.Sprintf("tag %d", r.Digest))
	}
	if r.Direct {
		arguments = append(arguments, "in device memory")
	}
	return fmt.Sprintf("%v(%s) #%d", r.Kind, strings.Join(arguments, ", "), r.Seq)
}

// Fingerprint hashes c with the per-rank counts that all ranks share, if any.
func (c Call) Fingerprint(counts []int) uint64 {
	hash := Mix(uint64(c.Kind)|uint64(c.Type)<<8|uint64(c.Op)<<16|uint64(c.Bits)<<24|uint64(uint16(c.Root))<<32, 0)
	if c.Feedback {
		hash = Mix(hash, 1)
	}
	if c.Direct {
		hash = ^hash
	}
	return MixAll(Mix(hash, uint64(c.Count)), counts)
}

// Mix folds a value into a hash. It guards against accidents, not adversaries.
func Mix(hash, value uint64) uint64 {
	high, low := bits.Mul64(bits.RotateLeft64(hash, 23)^value^0x2545f4914f6cdd1d, 0x9e3779b97f4a7c15)
	return high ^ low
}

// MixAll folds a list into a hash.
func MixAll(hash uint64, values []int) uint64 {
	for _, value := range values {
		hash = Mix(hash, uint64(value))
	}
	return hash
}
