package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
)

// Library is libibverbs, as package rdma loads it.
type Library struct {
	Symbol func(name string) (uintptr, error)
	Call   func(function uintptr, args ...uintptr) (result, _, _ uintptr)
}

func (l *Library) has(name string) bool {
	_, err := l.Symbol(name)
	return err == nil
}

// call calls a function by name, and returns errno as well.
//
//go:uintptrescapes
func (l *Library) call(name string, args ...uintptr) (uintptr, error) {
	function, err := l.Symbol(name)
	locate, missing := l.Symbol("__errno_location")
	if err = errors.Join(err, missing); err != nil {
		return 0, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno, _, _ := l.Call(locate)
	*at[int32](errno) = 0
	result, _, _ := l.Call(function, args...)
	return result, fmt.Errorf("%s: %w", name, syscall.Errno(*at[int32](errno)))
}

// create calls a function that returns a pointer.
//
//go:uintptrescapes
func (l *Library) create(name string, args ...uintptr) (uintptr, error) {
	made, err := l.call(name, args...)
	if made == 0 {
		return 0, err
	}
	return made, nil
}

// do calls a function that returns an error number, or else -1 with errno set.
//
//go:uintptrescapes
func (l *Library) do(name string, args ...uintptr) error {
	result, err := l.call(name, args...)
	switch code := int32(result); {
	case code == 0:
		return nil
	case code < 0:
		return err
	default:
		return fmt.Errorf("%s: %w", name, syscall.Errno(code))
	}
}

// destroy frees what create made, if it did. Nothing could be done about a failure.
func (l *Library) destroy(name string, made uintptr) {
	if made != 0 {
		_ = l.do(name, made)
	}
}
