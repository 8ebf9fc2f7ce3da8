package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/elastic"
	_ "github.com/tutti-ccl/tutti/etcd"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/failure"
	_ "github.com/tutti-ccl/tutti/metrics"
	_ "github.com/tutti-ccl/tutti/rdma"
	"github.com/tutti-ccl/tutti/transfer"
)

func main() {}

var (
	errInProgress = errors.New("in progress")
	errPanicked   = errors.New("tutti has a bug")
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", tutti.ErrInvalidArgument, fmt.Sprintf(format, args...))
}

func misused(words string) error { return fmt.Errorf("%w: %s", tutti.ErrInvalidUsage, words) }

var errNullOutput = invalid("an output pointer is NULL")

// serve runs a call from C.
func serve(self *C.caller, call func() error) C.ncclResult_t {
	err := guarded(call)
	if err == nil {
		return C.ncclSuccess
	}
	return reportError(self, err)
}

// guarded turns a panic into an error, since the library must not end its host program.
func guarded(call func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", errPanicked, cause)
		}
	}()
	return call()
}

// reportError leaves an error for the shim, and returns its code.
func reportError(self *C.caller, err error) C.ncclResult_t {
	result := resultOf(err)
	if result != C.ncclSuccess && result != C.ncclInProgress {
		putString(&self.error[0], len(self.error), err.Error())
		putString(&self.debug[0], len(self.debug), ncclVariable("NCCL_DEBUG"))
		self.reason = reasonOf(err)
	}
	return result
}

// resultOf returns the NCCL result code of an error. An error of several kinds gets the code of the first that matches.
func resultOf(err error) C.ncclResult_t {
	is := func(kind error) bool { return errors.Is(err, kind) }
	switch {
	case err == nil:
		return C.ncclSuccess
	case is(errInProgress):
		return C.ncclInProgress
	case is(errPanicked):
		return C.ncclInternalError
	case is(tutti.ErrInvalidArgument) || is(transfer.ErrOutOfBounds):
		return C.ncclInvalidArgument
	case blamesPeer(err) || is(tutti.ErrEvicted):
		return C.ncclRemoteError
	case is(context.DeadlineExceeded):
		return C.ncclTimeout
	case is(tutti.ErrInvalidUsage) || is(tutti.ErrMismatch) || is(tutti.ErrAborted) || is(tutti.ErrClosed) ||
		is(transfer.ErrClosed) || is(context.Canceled):
		return C.ncclInvalidUsage
	case errors.As(err, new(*cuda.Error)) || is(failure.ErrGPU):
		return C.ncclUnhandledCudaError
	case reasonOf(err) != C.tuttiNoReason:
		return C.ncclRemoteError
	}
	return C.ncclSystemError
}

// blamesPeer reports whether an error names a peer. Those of package elastic have come through the Go API, and so have its type.
func blamesPeer(err error) bool {
	return errors.As(err, new(*failure.PeerError)) || errors.As(err, new(*tutti.PeerError))
}

// reasonOf returns the finer code that tutti.h adds to a result.
func reasonOf(err error) (reason C.int) {
	for code, kind := range []error{
		C.tuttiUnknownRegion: transfer.ErrUnknownRegion, C.tuttiOutOfBounds: transfer.ErrOutOfBounds,
		C.tuttiNotWritable: transfer.ErrReadOnly,
		C.tuttiRevoked:     transfer.ErrRevoked, C.tuttiStale: transfer.ErrStale, C.tuttiBacklog: transfer.ErrBacklog,
		C.tuttiNotLinked: transfer.ErrNotLinked, C.tuttiCancelled: context.Canceled,
		C.tuttiJobOver: elastic.ErrJobOver, C.tuttiSuperseded: elastic.ErrSuperseded,
	} {
		if reason == C.tuttiNoReason && kind != nil && errors.Is(err, kind) {
			reason = C.int(code)
		}
	}
	if errors.Is(err, transfer.ErrUnconfirmed) {
		reason |= C.tuttiUnconfirmed
	}
	return reason
}

// putString copies text to a C string, and cuts it short if it must.
func putString(into *C.char, room int, text string) {
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(into)), room)
	bytes[copy(bytes[:room-1], text)] = 0
}

func duration(milliseconds C.int64_t) time.Duration {
	return time.Duration(min(milliseconds, math.MaxInt64/C.int64_t(time.Millisecond))) * time.Millisecond
}

// contextOf returns a context with the thread's deadline, if it has one.
func contextOf(self *C.caller) (context.Context, context.CancelFunc) {
	if self.timeout == 0 {
		return context.Background(), func() {}
	}
	return context.WithTimeout(context.Background(), duration(self.timeout))
}

// cancellable is contextOf for work that may have to be stopped.
func cancellable(self *C.caller) (context.Context, context.CancelFunc) {
	return communicator.Cancellable(duration(self.timeout))
}

// waitContext returns a context for a wait of some milliseconds, or with -1 of any length.
func waitContext(milliseconds C.int64_t) (context.Context, context.CancelFunc) {
	if milliseconds < 0 {
		return context.WithCancel(context.Background())
	}
	return context.WithTimeout(context.Background(), duration(milliseconds))
}
