// Package memory describes the caller's memory to the packages that move it.
package memory

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// View is some elements.
type View struct {
	Data   unsafe.Pointer
	Length int
	Type   elem.Type
	Device uint8 // 0 for host memory, or a number that package gpu gives out
}

// Size returns the number of bytes.
func (v View) Size() int { return v.Length * v.Type.Size() }

// Valid reports whether the view could be real. No size in bytes then overflows.
func (v View) Valid() bool { return uint(v.Length) <= 1<<56 && (v.Data != nil || v.Length == 0) }

// Bytes returns host memory itself.
func (v View) Bytes() []byte { return unsafe.Slice((*byte)(v.Data), v.Size()) }

// Opaque is a View whose fields are hidden, so that a public type can be defined by it.
type Opaque struct{ view View }

// Opaque hides a view.
func (v View) Opaque() Opaque { return Opaque{v} }

// View undoes Seal.
func (s Opaque) View() View { return s.view }

// Piece is a run of bytes to copy, with its offsets in two buffers.
type Piece struct{ Dst, Src, Size int }
