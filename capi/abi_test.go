//go:build cgo

package main

import (
	"fmt"
	"io/fs"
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
	return exportsOf(t, prefix+"/lib/libtutti.so")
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

func TestPrototypesAreNVIDIAs(t *testing.T) {
	install(t)
	prototypes := matches(`(?m)^((?:ncclResult_t|const char ?\*|void)\s*nccl\w+\s*\([^;]*;)`, theirHeader(t))
	program := "#define NCCL_OS_LINUX\n#include <nccl.h>\n"
	// The compiler objects to a function that our header lacks, and then to a prototype that differs from ours.
	program += "void *declared[] = {" + strings.Join(matches(`(nccl\w+)\s*\(`, strings.Join(prototypes, "")), ", ") + "};\n"
	compileText(t, program+strings.Join(prototypes, "\n")+"\nint main(void) {}", ownFlags())
}

// textOf returns the files at or below a path whose names have a suffix, joined.
func textOf(t *testing.T, root, suffix string) string {
	var text []byte
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, suffix) {
			return err
		}
		content, err := os.ReadFile(path)
		text = append(text, content...)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestEveryExportIsKnownAndTested(t *testing.T) {
	install(t)
	own := matches(`[ *](tutti\w+)\(`, textOf(t, "include/tutti.h", ""))
	known := slices.Clone(own)
	for _, theirs := range nvidia(t) {
		known = append(known, exportsOf(t, ncclOf(theirs))...)
	}
	exported, tests := symbols(t), textOf(t, "testdata", ".c")
	for _, name := range own {
		if !slices.Contains(exported, name) {
			t.Error(name, "is not exported")
		}
	}
	for _, name := range exported {
		if !slices.Contains(known, name) {
			t.Error(name, "is exported, but neither by NVIDIA's library nor in tutti.h")
		}
		if !strings.Contains(tests, strings.TrimSuffix(strings.TrimPrefix(name, "p"), "Config")) {
			t.Error(name, "is not tested")
		}
	}
}

func TestTheDocsListWhatIsRefused(t *testing.T) {
	_, section, _ := strings.Cut(textOf(t, "../docs/c.md", ""), "## Unsupported")
	section, _, _ = strings.Cut(section, "\n## ")
	listed := matches("`(nccl\\w+)`", strings.Join(matches(`(?m)^\|[^|]*\|([^|]*)\|`, section), ""))
	refusals := textOf(t, "testdata/device_api/refusals.c", "")
	tested := matches(`(?:REFUSED\(|CLEARS.*?, |does not support )(nccl[A-Za-z0-9]+)[,"]`, refusals)
	slices.Sort(listed)
	slices.Sort(tested)
	if len(tested) == 0 || !slices.Equal(listed, tested) {
		t.Errorf("docs/c.md lists %v, and the refusals that are tested are %v", listed, tested)
	}
}
