//go:build cgo

package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// prefix is where the library has been installed, once a test has needed it.
var prefix string

func TestMain(m *testing.M) {
	need.DefaultSettings()
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "NCCL_") {
			_ = os.Unsetenv(name)
		}
	}
	hideConfFiles()
	m.Run()
	_ = os.RemoveAll(prefix)
}

// hideConfFiles keeps this machine's files of NCCL's variables from the tests. Nothing turns the system's file off,
// but a variable that is set and empty wins over it.
func hideConfFiles() {
	_ = os.Setenv("NCCL_CONF_FILE", os.DevNull)
	text, _ := os.ReadFile("/etc/nccl.conf")
	variables, _ := parseConf(string(text))
	for _, v := range variables {
		_ = os.Setenv(v.name, os.Getenv(v.name))
	}
}

// run returns a command's output. Words with an = before the command are its environment.
func run(t *testing.T, words ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "env", append([]string{"TUTTI_IFACE=lo", "CUDA_VISIBLE_DEVICES="}, words...)...)
	var stderr strings.Builder
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", strings.Join(words, " "), err, output, stderr.String())
	}
	return string(output)
}

func install(t *testing.T) {
	if testing.Short() {
		t.Skip("the library is built without the race detector")
	}
	need.Program(t, "make")
	if prefix != "" {
		return
	}
	need.Watch(".")
	var err error
	prefix, err = os.MkdirTemp("", "tutti")
	if err != nil {
		t.Fatal(err)
	}
	run(t, "make", "-C", "..", "install", "PREFIX="+prefix, "BUILD="+prefix+"/build")
}

// nvidia returns the prefixes where NVIDIA's NCCL is installed, from the oldest to the newest.
func nvidia(t *testing.T) []string {
	prefixes := filepath.SplitList(os.Getenv("NVIDIA_NCCL"))
	if len(prefixes) == 0 {
		need.Skip(t, "NVIDIA_NCCL, a list of prefixes that hold NVIDIA's NCCL, with 2.32 last")
	}
	return prefixes
}

func headerOf(prefix string) []string {
	return []string{"-I" + prefix + "/include", "-Itestdata/cuda_stubs"}
}
func libraryOf(prefix string) []string {
	return []string{"-L" + prefix + "/lib", "-Wl,-rpath," + prefix + "/lib", "-lnccl"}
}

func newestHeader(t *testing.T) []string { return headerOf(nvidia(t)[len(nvidia(t))-1]) }

func compile(t *testing.T, compiler string, arguments ...[]string) (program string) {
	t.Helper()
	program = filepath.Join(t.TempDir(), "program")
	run(t, append([]string{compiler, "-Wall", "-Wextra", "-Werror", "-pthread", "-o", program}, slices.Concat(arguments...)...)...)
	return program
}

// ownFlags builds a program with tutti's header and library.
func ownFlags() []string { return append(libraryOf(prefix), "-I"+prefix+"/include") }

// withEachHeader gives the flags that build a program for tutti's library.
func withEachHeader(t *testing.T, test func(t *testing.T, flags []string)) {
	install(t)
	own := ownFlags()
	t.Run("tutti's header", func(t *testing.T) { test(t, own) })
	t.Run("NVIDIA's header", func(t *testing.T) { test(t, append(newestHeader(t), own...)) })
}

const network = `ip link set lo up && ip link add net1 type veth peer name net10 &&
	for n in 1 10; do ip address add 10.0.$n.1/24 dev net$n && ip link set net$n up; done && exec "$@"`

func TestScenarios(t *testing.T) {
	withEachHeader(t, func(t *testing.T, flags []string) {
		sources, _ := filepath.Glob("testdata/*.c")
		playAll(t, compile(t, "cc", sources, flags))
	})
}

// harness is what a program of scenarios needs besides them.
var harness = []string{"testdata/harness.c", "testdata/scenario.c"}

// playAll runs each of a program's scenarios as a subtest.
func playAll(t *testing.T, program string) {
	for name := range strings.FieldsSeq(run(t, program)) {
		t.Run(name, func(t *testing.T) {
			if !strings.HasPrefix(name, "namespaced_") {
				run(t, program, name)
				return
			}
			need.Namespaces(t)
			need.Program(t, "ip")
			run(t, "unshare", "--net", "sh", "-c", network, "sh", program, name)
		})
	}
}

func TestUnderMPI(t *testing.T) {
	need.Program(t, "mpicc.mpich")
	withEachHeader(t, func(t *testing.T, flags []string) {
		program := compile(t, "mpicc.mpich", []string{"testdata/mpi/regroup.c"}, flags)
		run(t, "UCX_TLS=posix,self", "mpirun.mpich", "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "4", program)
	})
}

var example = []string{"../examples/c/allreduce.c"}

func wantSums(t *testing.T, command ...string) {
	t.Helper()
	if got := run(t, command...); got != "3 10\n" {
		t.Errorf("got %q", got)
	}
}

func TestPkgConfigServesCAndCPlusPlus(t *testing.T) {
	install(t)
	need.Program(t, "pkg-config")
	need.Program(t, "c++")
	for _, root := range []string{prefix, prefix + "/build"} {
		flags := strings.Fields(run(t, "PKG_CONFIG_PATH="+root+"/lib/pkgconfig", "pkg-config", "--cflags", "--libs", "tutti"))
		for compiler, standard := range map[string]string{"cc": "-std=c99", "c++": "-std=c++11"} {
			wantSums(t, "LD_LIBRARY_PATH="+root+"/lib", compile(t, compiler, []string{standard, "-pedantic", "-include", "tutti.h"}, example, flags))
		}
	}
}

func TestItStandsInForNVIDIAsLibrary(t *testing.T) {
	install(t)
	for _, theirs := range nvidia(t) {
		program := compile(t, "cc", example, headerOf(theirs), libraryOf(theirs))
		wantSums(t, "LD_PRELOAD="+prefix+"/lib/libtutti.so", program)
		wantSums(t, "LD_LIBRARY_PATH="+prefix+"/lib", program)
		opener := compileText(t, "#include <dlfcn.h>\n"+`int main(void) { return !dlsym(dlopen("libnccl.so.2", RTLD_NOW), "tuttiBarrier"); }`, nil)
		run(t, "LD_PRELOAD="+prefix+"/lib/libnccl.so.2", "LD_LIBRARY_PATH="+theirs+"/lib", opener)
	}
}
