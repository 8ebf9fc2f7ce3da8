//go:build cgo

package main

import (
	"path/filepath"
	"testing"
)

func TestRequests(t *testing.T) {
	install(t)
	sources, _ := filepath.Glob("testdata/requests/*.c")
	playAll(t, compile(t, "cc", sources, harness, ownFlags()))
}
