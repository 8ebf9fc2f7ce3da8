//go:build cgo

package main

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestGrouping(t *testing.T) {
	install(t)
	sources, _ := filepath.Glob("testdata/grouping/*.c")
	harness := []string{"testdata/harness.c", "testdata/scenario.c", "-I" + prefix + "/include"}
	program := compile(t, "cc", sources, harness, libraryOf(prefix))
	for name := range strings.FieldsSeq(run(t, program)) {
		t.Run(name, func(t *testing.T) { run(t, program, name) })
	}
}
