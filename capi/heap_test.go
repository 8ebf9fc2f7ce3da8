//go:build cgo

package main

import (
	"runtime"
	"runtime/debug"
	"testing"
)

var garbage []byte

func TestGarbageWithinTheHeadroomStartsNoCollection(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(100))
	var before, after debug.GCStats
	runtime.GC()
	debug.ReadGCStats(&before)
	for range heapHeadroom / 2 / 1024 {
		garbage = make([]byte, 1024)
	}
	debug.ReadGCStats(&after)
	if n := after.NumGC - before.NumGC; n != 0 {
		t.Errorf("%d collections have run", n)
	}
}
