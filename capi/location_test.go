//go:build cgo

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// failingDriver returns the directory of a libcuda.so.1 that has one GPU, on which every function returns what
// the variable of its name says, or else succeeds and does nothing.
func failingDriver(t *testing.T) string {
	declarations, err := os.ReadFile("../cuda/library.go")
	if err != nil {
		t.Fatal(err)
	}
	bodies := map[string]string{
		"cuDeviceGetCount":     "*first = 1;",
		"cuDeviceGetAttribute": `*first = second == 75 ? atoi(getenv("MAJOR") ?: "9") : 0;`,
	}
	source := "#include <stdlib.h>\n"
	for _, name := range matches(`declare\("(\w+)"\)`, string(declarations)) {
		source += fmt.Sprintf("int %s(int *first, int second) { (void)first, (void)second; %s return atoi(getenv(%[1]q) ?: \"0\"); }\n", name, bodies[name])
	}
	library := compileText(t, source, []string{"-shared", "-fPIC"})
	if err := os.Rename(library, filepath.Join(filepath.Dir(library), "libcuda.so.1")); err != nil {
		t.Fatal(err)
	}
	return filepath.Dir(library)
}

func TestAGPUThatCannotBeUsedIsAnError(t *testing.T) {
	install(t)
	driver := failingDriver(t)
	program := compileText(t, `#include <stdio.h>
#include <tutti.h>
int main(void) {
  ncclComm_t comm;
  ncclUniqueId id;
  void *memory;
  int made = ncclGetUniqueId(&id) ?: ncclCommInitRank(&comm, 1, id, 0);
  printf("%d %d %s", made, ncclMemAlloc(&memory, 1), ncclGetLastError(NULL));
  return tuttiSetDevice(TUTTI_NO_DEVICE) || ncclGetUniqueId(&id) || ncclCommInitRank(&comm, 1, id, 0);
}`, append(libraryOf(prefix), "-I"+prefix+"/include"))
	const onTheHost, refused = "0 0 ", "1 1 "
	for variables, want := range map[string][2]string{
		"cuInit=100":                       {onTheHost}, // no device
		"cuInit=34":                        {onTheHost}, // the toolkit's stub
		"cuInit=803 CUDA_VISIBLE_DEVICES=": {onTheHost},
		"cuInit=803":                       {refused, "cuInit"},
		"MAJOR=6":                          {refused, "unsupported_hardware"},
		"cuDevicePrimaryCtxRetain=2":       {refused, "cuDevicePrimaryCtxRetain"},
		"cuModuleLoadData=222":             {refused, "kernel_specialization_unavailable"},
		"cuMemAlloc_v2=2":                  {refused, "cuMemAlloc"},
	} {
		got := run(t, append(strings.Fields("CUDA_VISIBLE_DEVICES=0 "+variables), "LD_LIBRARY_PATH="+driver, program)...)
		if !strings.HasPrefix(got, want[0]) || !strings.Contains(got, want[1]) {
			t.Errorf("with %s, got %q, want %q", variables, got, want)
		}
	}
}
