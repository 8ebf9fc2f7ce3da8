//go:build cgo

package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// exportsOf returns a library's symbols, without the two that the linker adds to every library.
func exportsOf(t *testing.T, library string) []string {
	names := strings.Fields(run(t, "nm", "--dynamic", "--defined-only", "--just-symbols", library))
	return slices.DeleteFunc(names, func(name string) bool { return name == "_init" || name == "_fini" })
}

func ncclOf(prefix string) string { return prefix + "/lib/libnccl.so.2" }

func TestEverySymbolOfNVIDIAsLibraryIsExported(t *testing.T) {
	install(t)
	ours := exportsOf(t, ncclOf(prefix))
	if !slices.Equal(ours, symbols(t)) {
		t.Error("libnccl.so.2 and libtutti.so have different symbols")
	}
	for _, theirs := range nvidia(t) {
		names := exportsOf(t, ncclOf(theirs))
		if !slices.Contains(names, "pncclAllReduce") {
			t.Errorf("%s has only %v", theirs, names)
		}
		for _, name := range names {
			if !slices.Contains(ours, name) {
				t.Errorf("%s exports %s", theirs, name)
			}
		}
	}
}

// opener loads the libraries that its arguments name, as Python would. It prints the file to which each symbol in the last one's
// table is bound, and then the file that a dlopen of NCCL's name finds.
const opener = `#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
static void show(void *symbol) { Dl_info info; puts(dladdr(symbol, &info) ? info.dli_fname : "nowhere"); }
int main(int argc, char **argv) {
  void *library = NULL;
  for (int i = 1; i < argc; i++) {
    library = dlopen(argv[i], RTLD_NOW | RTLD_GLOBAL);
    if (!library) return puts(dlerror()), 1;
  }
  for (void **symbol = dlsym(library, "table"); *symbol; symbol++) show(*symbol);
  show(dlsym(dlopen("libnccl.so.2", RTLD_NOW), "ncclAllReduce"));
}`

func TestALibraryThatLinksEverySymbolBindsToThePreload(t *testing.T) {
	install(t)
	program := compileText(t, opener, nil)
	for _, theirs := range nvidia(t) {
		names := exportsOf(t, ncclOf(theirs))
		source := fmt.Sprintf("void %s(void);\nvoid *table[] = {%s, 0};", strings.Join(names, "(void), "), strings.Join(names, ", "))
		// PyTorch finds NVIDIA's library through an RPATH, which comes before LD_LIBRARY_PATH.
		user := compileText(t, source, append(libraryOf(theirs), "-shared", "-fPIC", "-Wl,-z,now,-z,defs,--disable-new-dtags"))
		// PyTorch and JAX may first load NVIDIA's library by its full path.
		for _, libraries := range [][]string{{user}, {ncclOf(theirs), user}} {
			got := run(t, append([]string{"LD_PRELOAD=" + ncclOf(prefix), program}, libraries...)...)
			if got != strings.Repeat(ncclOf(prefix)+"\n", len(names)+1) {
				t.Errorf("after loading %v, the symbols are in:\n%s", libraries, got)
			}
		}
	}
}

func TestTheDeviceAPIIsAnsweredOrRefused(t *testing.T) {
	install(t)
	sources, _ := filepath.Glob("testdata/device_api/*.c")
	includes := append(newestHeader(t), "-Itestdata/device_api", "-I"+prefix+"/include")
	playAll(t, compile(t, "cc", sources, harness, includes, libraryOf(prefix)))
}
