//go:build cgo

// Command capi is the core of the C library. "make lib" builds it as a shared object, which the shim in shim/ loads on first use.
//
// Its one job is to turn C's handles, pointers and NCCL's rules into calls of the runtime. It builds operation.Op
// descriptors and gives them to package communicator, as the Go API does. For transfers and elastic groups it calls
// the public packages. Nothing imports it.
//
// Each exported function is named core…, takes the calling thread's state, and returns an ncclResult_t. The shim keeps that
// state, since Go has no storage for a thread. A group belongs to the thread that opened it. All else may be
// used by any thread, and has a lock or is atomic. Each communicator is made on a goroutine of its own.
//
// C never holds a Go pointer, only a handle that is never given twice, so a stale handle is an error and no crash.
// No panic crosses into C.
package main
