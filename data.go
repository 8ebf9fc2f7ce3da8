package tutti

import (
	"reflect"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// Element is a type that operations work on. An int counts as an int64.
type Element interface {
	int | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 |
		float32 | float64 | Float16 | BFloat16 | Float8E4M3 | Float8E5M2
}

// Data is a slice of an [Element] type, or a [Buffer].
type Data interface {
	~[]int | ~[]int8 | ~[]int16 | ~[]int32 | ~[]int64 | ~[]uint8 | ~[]uint16 | ~[]uint32 | ~[]uint64 |
		~[]float32 | ~[]float64 | ~[]Float16 | ~[]BFloat16 | ~[]Float8E4M3 | ~[]Float8E5M2 | Buffer
}

// Buffer is a view of memory whose element type is known only at run time, or
// that Go does not own, such as a device's from package cuda. The zero Buffer may be passed where a buffer is ignored.
type Buffer memory.Opaque

// BufferOf returns a view of a slice.
func BufferOf[E Element](s []E) Buffer {
	return BufferAt[E](unsafe.Pointer(unsafe.SliceData(s)), len(s))
}

// BufferAt returns a view of length elements at data, which need not be aligned.
// The memory must stay valid until every operation on it has ended.
func BufferAt[E Element](data unsafe.Pointer, length int) Buffer {
	return Buffer(memory.View{Data: data, Length: length, Type: typeOf[[]E]()}.Opaque())
}

// Len returns the number of elements in b.
func (b Buffer) Len() int { return memory.Opaque(b).View().Length }

// Pointer returns the address of b's first element. If that is in device memory, only the device can follow it.
func (b Buffer) Pointer() unsafe.Pointer { return memory.Opaque(b).View().Data }

// Slice returns a view of the elements from up to to. If they are not all in b, it returns a Buffer that every call refuses.
func (b Buffer) Slice(from, to int) Buffer {
	v := memory.Opaque(b).View()
	switch {
	case from < 0 || from > to || to > v.Length:
		v.Length = -1
	case from == to:
		v.Length = 0 // and no pointer past the end
	default:
		v.Data, v.Length = unsafe.Add(v.Data, from*v.Type.Size()), to-from
	}
	return Buffer(v.Opaque())
}

func view[D Data](d D) memory.View {
	var typ elem.Type
	switch any((*D)(nil)).(type) { // the usual types need no further call
	case *Buffer:
		return (*memory.Opaque)(unsafe.Pointer(&d)).View()
	case *[]float32:
		typ = elem.Float32
	case *[]BFloat16:
		typ = elem.BFloat16
	default:
		typ = typeOf[D]()
	}
	s := *(*[]struct{})(unsafe.Pointer(&d)) // every slice has this form
	return memory.View{Data: unsafe.Pointer(unsafe.SliceData(s)), Length: len(s), Type: typ}
}

// typeOf returns the element type of a slice type.
func typeOf[D any]() elem.Type {
	switch t := reflect.TypeFor[D]().Elem(); t {
	case reflect.TypeFor[Float16]():
		return elem.Float16
	case reflect.TypeFor[BFloat16]():
		return elem.BFloat16
	case reflect.TypeFor[Float8E4M3]():
		return elem.Float8E4M3
	case reflect.TypeFor[Float8E5M2]():
		return elem.Float8E5M2
	default:
		return typeOfKind[t.Kind()]
	}
}

var typeOfKind = [...]elem.Type{
	reflect.Int: elem.Int64, reflect.Float32: elem.Float32, reflect.Float64: elem.Float64,
	reflect.Int8: elem.Int8, reflect.Int16: elem.Int16, reflect.Int32: elem.Int32, reflect.Int64: elem.Int64,
	reflect.Uint8: elem.Uint8, reflect.Uint16: elem.Uint16, reflect.Uint32: elem.Uint32, reflect.Uint64: elem.Uint64,
}
