//go:build cgo

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// theirHeader returns NVIDIA's newest, without comments and with its macros.
func theirHeader(t *testing.T) string {
	text := run(t, append([]string{"cc", "-E", "-P", "-dD", "-DNCCL_OS_LINUX", "-include", "nccl.h", "-xc", os.DevNull}, newestHeader(t)...)...)
	return text[strings.Index(text, "#define NCCL_MAJOR"):]
}

func symbols(t *testing.T) []string {
	return strings.Fields(run(t, "nm", "--dynamic", "--defined-only", "--just-symbols", prefix+"/lib/libtutti.so"))
}

func compileText(t *testing.T, text string, flags []string) string {
	source := filepath.Join(t.TempDir(), "generated.c")
	if err := os.WriteFile(source, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return compile(t, "cc", []string{source}, flags)
}

func TestConstantsAndLayoutsAreNVIDIAs(t *testing.T) {
	install(t)
	header := theirHeader(t)
	program := "#include <nccl.h>\n#include <stdio.h>\n#include <stddef.h>\n#define SHOW(x) printf(#x \" %lld\\n\", (long long)(x));\nint main(void) {\n"
	constants := matches(`#define (NCCL_\w+) [^{"\s]`, header)
	for _, body := range matches(`typedef enum\s*\{([^}]*)\}`, header) {
		constants = append(constants, matches(`(?:^|,)\s*(\w+)`, body)...)
	}
	for _, name := range matches(`\}\s*(nccl\w+);`, header) {
		constants = append(constants, "sizeof("+name+")")
	}
	for _, name := range constants {
		program += "SHOW(" + name + ")\n"
	}
	for typ, initializer := range map[string]string{"ncclConfig_t": "CONFIG", "ncclCollConfig_t": "COLLCONFIG", "ncclEncryptionConfig_t": "ENCRYPTION_CONFIG", "ncclSimInfo_t": "SIM_INFO"} {
		program += fmt.Sprintf("%s a_%[1]s = NCCL_%s_INITIALIZER;\n", typ, initializer)
		for _, field := range matches(`(\w+);`, matches(`\{([^{}]*)\}\s*`+typ+`;`, header)[0]) {
			program += fmt.Sprintf("SHOW(offsetof(%s, %s)) SHOW(sizeof a_%[1]s.%[2]s) SHOW(a_%[1]s.%[2]s)\n", typ, field)
		}
	}
	ours := strings.Split(run(t, compileText(t, program+"}", []string{"-I" + prefix + "/include"})), "\n")
	theirs := strings.Split(run(t, compileText(t, program+"}", newestHeader(t))), "\n")
	if len(theirs) < 200 {
		t.Errorf("only %d values were compared", len(theirs))
	}
	for i := range theirs {
		if ours[i] != theirs[i] && !strings.Contains(ours[i], "NCCL_PATCH") {
			t.Errorf("got %s, want %s", ours[i], theirs[i])
		}
	}
}

func TestEveryFunctionIsExportedAndTestedOrRefused(t *testing.T) {
	install(t)
	read := func(pattern string) (text string) {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			bytes, _ := os.ReadFile(path)
			text += string(bytes)
		}
		return text
	}
	header, tests := theirHeader(t), read("testdata/*.c")
	prototypes := matches(`(?m)^((?:ncclResult_t|const char ?\*|void)\s*nccl\w+\s*\([^;]*;)`, header)
	// The compiler objects to one that differs from ours.
	compileText(t, "#define NCCL_OS_LINUX\n#include <nccl.h>\n"+strings.Join(prototypes, "\n")+"\nint main(void) {}", []string{"-I" + prefix + "/include"})

	_, unsupported, _ := strings.Cut(read("../docs/c.md"), "## Unsupported")
	exported := symbols(t)
	names := slices.Concat(matches(`(nccl\w+)\s*\(`, strings.Join(prototypes, "")), matches(`[ *](tutti\w+)\(`, read("include/tutti.h")), []string{"ncclResetDebugInit", "ncclDevCommCreate", "ncclDevCommDestroy"})
	program := "#include <string.h>\nconst char *ncclGetLastError(void *);\nint main(void) {\nint wrong = 0;\n"
	for _, name := range names {
		switch {
		case !slices.Contains(exported, name):
			t.Error(name, "is not exported")
		case strings.Contains(unsupported, "`"+name+"`"):
			program += fmt.Sprintf("int %s(void); wrong += %[1]s() != 5 || !strstr(ncclGetLastError(0), \"support %[1]s\");\n", name)
		case !strings.Contains(tests, strings.TrimSuffix(name, "Config")):
			t.Error(name, "is neither tested nor listed as unsupported")
		}
	}
	run(t, compileText(t, program+"return wrong; }", libraryOf(prefix)))
	for _, name := range exported {
		if !slices.Contains(names, strings.TrimPrefix(name, "p")) {
			t.Error(name, "is exported, but in no header")
		}
	}
}
