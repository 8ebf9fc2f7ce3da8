package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/status"
)

// Policy says what to do if the GPU cannot be used. Its values are stable.
type Policy string

// The policies.
const (
	// PreferGPU falls back to host memory and the CPU's kernels.
	PreferGPU Policy = "prefer_gpu"
	// RequireGPU fails, and never runs on the CPU.
	RequireGPU Policy = "require_gpu"
)

// Device is a GPU, or the host in its place. It is safe for concurrent use, and needs no closing.
type Device struct {
	report Report
	gpu    *gpu.Device // nil after a fallback
}

// Open returns the GPU with an ordinal. If that GPU cannot be used, the policy says what happens.
// The errors of Open and of a Device's methods have the type [*Error].
func Open(ordinal int, policy Policy) (*Device, error) {
	if ordinal < 0 || policy != PreferGPU && policy != RequireGPU {
		detail := fmt.Sprintf("want an ordinal from 0, and %s or %s, not %d and %q", PreferGPU, RequireGPU, ordinal, policy)
		return nil, &Error{InvalidInput, CPU, Sanitize(detail)}
	}
	return open(probe(ordinal), policy)
}

func open(p probed, policy Policy) (*Device, error) {
	report := Assess(p.facts)
	if report.Fallback != nil {
		status.CountOccurrence(status.Fallback, string(report.Fallback.Reason))
	}
	if report.Fallback != nil && policy == RequireGPU {
		return nil, report.Fallback
	}
	return &Device{report, p.device}, nil
}

// Report says which back end the device has, and if that is the CPU, why.
func (d *Device) Report() Report {
	report := d.report
	if report.Fallback != nil {
		report.Fallback = new(*report.Fallback)
	}
	return report
}

// WithDevice lets a communicator, and those made from it, take the device's buffers.
func WithDevice(d *Device) tutti.Option {
	if d == nil {
		return tutti.Option(settings.GiveDevice[gpu.Device](nil))
	}
	return tutti.Option(settings.GiveDevice(d.gpu))
}

// Stream is a CUstream or cudaStream_t of the device's primary context. 0 is the default stream.
type Stream uintptr

// Event is a CUDA event as a condition for a transfer, which then waits for the GPU without holding up its caller.
type Event struct {
	Device *Device
	Handle uintptr // a CUevent or cudaEvent_t that has been recorded, and is not destroyed while anything waits for it
}

// Wait returns once the GPU has passed the event's latest recording, or has broken, or ctx has ended.
// After a fallback it returns at once.
func (e Event) Wait(ctx context.Context) error {
	if e.Device.gpu == nil {
		return nil
	}
	err := e.Device.gpu.AwaitEvent(gpu.Event(e.Handle), ctx.Err)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return e.Device.explain(err)
}

// Enqueue is [tutti.Comm.Start] in the order of a stream. The operations begin when the stream gets to them, and
// the stream goes on when they have succeeded. Their buffers are in use until the stream is past them.
//
// If they fail, the request ends with the error and the stream is held, so that nothing queued behind them uses a wrong
// result. So wait for the request before you wait for the stream. [tutti.Comm.Revoke], Abort, Repair, Close and a Shrink
// with [tutti.WithAbort] let it go on, with arbitrary bytes in the destinations. Nothing is held for a bad argument, after
// one of those calls, or on an elastic group's communicator, where a failure keeps the step from being applied.
//
// It waits neither for the stream nor for peers, unless the stream is full, or the communicator has a Do or
// Start on device memory that has not ended. Those in turn wait for what is queued, so use one kind at a time.
//
// If the stream is being captured, the operations become part of its graph, and the request has ended on return. A replay
// has no deadline. If one fails, its stream is held in the same way, and [tutti.Comm.Err] returns the cause.
//
// On host buffers, as after a fallback, the stream is ignored and the operations have ended on return.
func Enqueue(ctx context.Context, c *tutti.Comm, stream Stream, ops ...tutti.Op) *tutti.Request {
	return submit(ctx, c, ops, communicator.SubmitOptions{Queueing: &gpu.Queueing{Stream: gpu.Stream(stream)}})
}

// submit is [tutti.Comm.Start] with options.
func submit(ctx context.Context, c *tutti.Comm, ops []tutti.Op, options communicator.SubmitOptions) *tutti.Request {
	started, err := (*communicator.Communicator)(c).Submit(ctx, operation.Descriptors(ops), options)
	return (*tutti.Request)(communicator.AsRequest(started, err))
}

func (d *Device) invalid(format string, args ...any) error {
	return &Error{InvalidInput, d.report.Backend, Sanitize(fmt.Sprintf(format, args...))}
}

// explain turns an error of package gpu or of the host's allocator into an *Error.
func (d *Device) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, gpu.ErrInvalid):
		return d.invalid("%v", err)
	}
	return &Error{DriverRuntimeFailure, d.report.Backend, Sanitize(err.Error())}
}

func viewOf(b tutti.Buffer) memory.View { return memory.Opaque(b).View() }

// Alloc returns a buffer on the device, whose contents are not set.
// On a GPU it takes at least 2 MiB, so cut small buffers from one with [tutti.Buffer.Slice].
func Alloc[E tutti.Element](d *Device, length int) (tutti.Buffer, error) {
	v := viewOf(tutti.BufferAt[E](nil, length))
	if length < 0 || length > 1<<56 {
		return tutti.Buffer{}, d.invalid("a length of %d", length)
	}
	if d.gpu == nil {
		return allocOnHost[E](d, length)
	}
	at, err := d.gpu.Alloc(v.Size())
	if err != nil {
		return tutti.Buffer{}, d.explain(err)
	}
	return tutti.Buffer(d.gpu.View(at, length, v.Type).Opaque()), nil
}

func allocOnHost[E tutti.Element](d *Device, length int) (tutti.Buffer, error) {
	var element E
	size := max(length*int(unsafe.Sizeof(element)), 1)
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return tutti.Buffer{}, d.explain(err)
	}
	onHost.Store(unsafe.Pointer(&bytes[0]), bytes)
	return tutti.BufferAt[E](unsafe.Pointer(&bytes[0]), length), nil
}

// onHost maps the address of each buffer that Alloc has returned after a fallback to its bytes.
var onHost sync.Map

// Free gives back what [Alloc] returned. On a GPU it waits for every stream.
func (d *Device) Free(b tutti.Buffer) error {
	if d.gpu != nil {
		return d.explain(d.gpu.Free(gpu.AddressOf(viewOf(b))))
	}
	bytes, known := onHost.LoadAndDelete(b.Pointer())
	if !known {
		return d.invalid("Alloc did not return this buffer, or it is free already")
	}
	return d.explain(unix.Munmap(bytes.([]byte)))
}

// Wrap returns a view of device memory that something else has allocated, such as a part of one of PyTorch's
// segments. After a fallback it takes only host memory, as [tutti.BufferAt] does.
func Wrap[E tutti.Element](d *Device, data unsafe.Pointer, length int) (tutti.Buffer, error) {
	v := viewOf(tutti.BufferAt[E](data, length))
	if d.gpu != nil {
		v = d.gpu.View(gpu.AddressOf(v), length, v.Type)
	} else if _, onDevice := OrdinalOf(data); onDevice {
		const format = "%p is in device memory, and this device has fallen back to the host: %v"
		return tutti.Buffer{}, d.invalid(format, data, d.report.Fallback)
	}
	if err := d.check(v); err != nil {
		return tutti.Buffer{}, err
	}
	return tutti.Buffer(v.Opaque()), nil
}

// check returns an error unless a view is valid, and is either host memory or live memory of this GPU.
func (d *Device) check(v memory.View) error {
	switch {
	case !v.Valid() || v.Type == 0:
		return d.invalid("%d elements of type %v at %p", v.Length, v.Type, v.Data)
	case v.Device == 0:
		return nil
	case d.gpu == nil:
		return d.invalid("the buffer is on a GPU, and this device is not")
	}
	_, err := d.gpu.Locate(v)
	return d.explain(err)
}

// checkPair checks the two buffers of a copy or a conversion.
func (d *Device) checkPair(dst, src tutti.Buffer) (to, from memory.View, err error) {
	to, from = viewOf(dst), viewOf(src)
	if err = cmp.Or(d.check(to), d.check(from)); err != nil {
		return to, from, err
	}
	a, b := gpu.AddressOf(to), gpu.AddressOf(from)
	overlap := max(a, b) < min(a+gpu.Pointer(to.Size()), b+gpu.Pointer(from.Size()))
	same := a == b && to.Size() == from.Size()
	switch {
	case to.Length != from.Length:
		err = d.invalid("dst has %d elements, and src %d", to.Length, from.Length)
	case overlap && !same:
		err = d.invalid("dst and src overlap, and are not the same memory")
	}
	return to, from, err
}

// Copy copies between buffers of one type and length, each on the device or on the host, and waits for the copy.
// It does not wait for the work on any of the program's streams.
func (d *Device) Copy(dst, src tutti.Buffer) error {
	to, from, err := d.checkPair(dst, src)
	switch {
	case err != nil:
		return err
	case to.Type != from.Type:
		return d.invalid("dst is %v, and src is %v", to.Type, from.Type)
	case to.Data == from.Data || to.Length == 0:
		return nil
	case to.Device|from.Device == 0:
		copy(to.Bytes(), from.Bytes())
		return nil
	}
	return d.explain(d.gpu.Copy(to, from))
}

// Scale multiplies the floats of src by a factor and stores them as those of dst, such as float32 gradients as bfloat16, and
// waits for the result. Both buffers are on the device. The product is a float64, which is rounded to float32 and then
// to any narrower type.
func (d *Device) Scale(dst, src tutti.Buffer, factor float64) error {
	to, from, err := d.checkPair(dst, src)
	switch {
	case err != nil:
		return err
	case !to.Type.IsFloat() || !from.Type.IsFloat() || math.IsNaN(factor) || math.IsInf(factor, 0):
		return d.invalid("want floats and a finite factor, not %v, %v and %g", to.Type, from.Type, factor)
	case to.Length == 0:
		return nil
	case d.gpu == nil:
		reduce.Scale(to.Data, to.Type, from.Data, from.Type, to.Length, factor)
		return nil
	case to.Device == 0 || from.Device == 0:
		return d.invalid("dst and src must be on the device")
	}
	return d.explain(d.gpu.Scale(to, from, factor))
}
