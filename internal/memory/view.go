// Package memory describes the caller's buffers to the packages that move them, and allocates shareable memory, which
// other processes on the host can map. It also lists the memory that network adapters may use in place.
//
// A [View] is a plain value. The tables of [Shareable] and of [Registered] memory belong to the process and have locks, so any
// goroutine may use them. Of tutti's packages, memory imports only elem and sys.
package memory

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// View is a run of elements of one type, in host or device memory. It does not own them.
type View struct {
	Data   unsafe.Pointer
	Length int
	Type   elem.Type
	Device uint8 // 0 for host memory, or a number that package gpu gives out
}

// Size returns the number of bytes.
func (v View) Size() int { return v.Length * v.Type.Size() }

// Valid reports whether the view's address and length could be real. If they could, its size in bytes does not overflow.
func (v View) Valid() bool { return uint(v.Length) <= 1<<56 && (v.Data != nil || v.Length == 0) }

// Bytes returns the view's memory without copying it. The view must be of host memory.
func (v View) Bytes() []byte { return unsafe.Slice((*byte)(v.Data), v.Size()) }

// Opaque is a View whose fields are hidden, so that a public type can be defined by it.
type Opaque struct{ view View }

// Opaque hides the view's fields.
func (v View) Opaque() Opaque { return Opaque{v} }

// View returns the view that was hidden.
func (o Opaque) View() View { return o.view }

// Piece is a run of bytes to copy, with its offsets in two buffers.
type Piece struct{ Dst, Src, Size int }
