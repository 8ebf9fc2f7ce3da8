// Command gen compiles the kernels to PTX with NVRTC, which needs neither a GPU nor a host compiler. It takes
// that from conda-forge: the oldest CUDA 12, since a driver cannot load PTX from a newer toolkit than its own.
package main

import (
	"bytes"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/ebitengine/purego"
)

const toolkit = "cuda-nvrtc=12.0.76"

var options = []string{
	"--gpu-architecture=compute_70",
	"--std=c++17",
	"--fmad=false", // a fused multiply-add would round differently from the CPU
	"--device-as-default-execution-space",
	"--include-path=kernels",
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	prefix := filepath.Join(must(os.UserCacheDir()), "tutti-nvrtc")
	library := filepath.Join(prefix, "lib", "libnvrtc.so.12")
	if _, err := os.Stat(library); err != nil {
		install := exec.Command("micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
			"--override-channels", "--channel", "conda-forge", toolkit)
		install.Stderr = os.Stderr
		must(0, install.Run())
	}
	nvrtc := must(purego.Dlopen(library, purego.RTLD_NOW))
	for _, source := range must(filepath.Glob("kernels/*.cu")) {
		must(0, os.WriteFile(strings.TrimSuffix(source, ".cu")+".ptx", compile(nvrtc, source), 0o644))
	}
}

func compile(nvrtc uintptr, source string) []byte {
	var create func(program *uintptr, text, name string, headers int, _, _ uintptr) int32
	var build func(program uintptr, count int, options []*byte) int32
	purego.RegisterLibFunc(&create, nvrtc, "nvrtcCreateProgram")
	purego.RegisterLibFunc(&build, nvrtc, "nvrtcCompileProgram")
	var program uintptr
	fetch := func(what string) []byte {
		var measure func(program uintptr, size *int) int32
		var get func(program uintptr, into []byte) int32
		purego.RegisterLibFunc(&measure, nvrtc, "nvrtcGet"+what+"Size")
		purego.RegisterLibFunc(&get, nvrtc, "nvrtcGet"+what)
		var size int
		measure(program, &size)
		text := make([]byte, size+1)
		get(program, text)
		return bytes.TrimRight(text, "\x00")
	}
	var flags []*byte
	for _, option := range options {
		flags = append(flags, &[]byte(option + "\x00")[0])
	}
	code := create(&program, string(must(os.ReadFile(source))), filepath.Base(source), 0, 0, 0)
	if code == 0 {
		code = build(program, len(flags), flags)
	}
	if remarks := fetch("ProgramLog"); code != 0 || len(remarks) > 0 {
		log.Fatalf("%s:\n%s", source, remarks)
	}
	return fetch("PTX")
}
