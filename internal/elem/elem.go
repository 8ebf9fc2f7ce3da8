// Package elem names the element types, and converts between float32 and the narrow floats, which are those of 8 and 16
// bits. It keeps no state, and imports nothing of tutti's.
package elem

import "fmt"

// Type is an element type. Its value is part of the wire format.
type Type uint8

// The element types. None is the type of a barrier and of a zero Buffer.
const (
	None Type = iota
	Int8
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	Float32
	Float64
	Float16
	BFloat16
	Float8E4M3
	Float8E5M2

	// Limit is one past the last type.
	Limit
)

var types = [Limit]struct {
	name string
	size int
}{
	None:       {"none", 1},
	Int8:       {"int8", 1},
	Uint8:      {"uint8", 1},
	Int16:      {"int16", 2},
	Uint16:     {"uint16", 2},
	Int32:      {"int32", 4},
	Uint32:     {"uint32", 4},
	Int64:      {"int64", 8},
	Uint64:     {"uint64", 8},
	Float32:    {"float32", 4},
	Float64:    {"float64", 8},
	Float16:    {"float16", 2},
	BFloat16:   {"bfloat16", 2},
	Float8E4M3: {"float8e4m3", 1},
	Float8E5M2: {"float8e5m2", 1},
}

// Size is the number of bytes in one element.
func (t Type) Size() int { return types[t].size }

// IsFloat reports whether t is a floating-point type.
func (t Type) IsFloat() bool { return t >= Float32 }

// IsNarrow reports whether t is a float of 8 or 16 bits. Reductions accumulate those in float32.
func (t Type) IsNarrow() bool { return t >= Float16 }

func (t Type) String() string {
	if t >= Limit {
		return fmt.Sprintf("type(%d)", uint8(t))
	}
	return types[t].name
}
