//go:build cgo

package main

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/surface"
)

// Those of nccl.h are held to NVIDIA's by TestConstantsAndLayoutsAreNVIDIAs, so only tutti.h's declarations are listed.
func TestTheSurfaceIsAsRecorded(t *testing.T) {
	install(t)
	text, err := os.ReadFile("include/tutti.h")
	if err != nil {
		t.Fatal(err)
	}
	header := replace(string(text), `(?s) */\*.*?\*/`, "")
	surface.Check(t, "../api/c-symbols.txt", symbols(t))
	surface.Check(t, "../api/c-header.txt", slices.Concat(constants(t, header), declarations(header)))
}

func replace(text, pattern, with string) string {
	return regexp.MustCompile(pattern).ReplaceAllString(text, with)
}

const enumeration = `enum\s*\{([^}]*)\}`

// constants returns the values of macros and enumerators, as the compiler finds them.
func constants(t *testing.T, header string) []string {
	names := matches(`#define (\w+) +\S`, header)
	for _, body := range matches(enumeration, header) {
		names = append(names, matches(`(?:^|,)\s*(\w+)`, body)...)
	}
	program := "#include <stdio.h>\n#include <tutti.h>\n#define SHOW(x) printf(#x \" = %lld\\n\", (long long)(x));\nint main(void) {\n"
	for _, name := range names {
		program += "SHOW(" + name + ")\n"
	}
	return strings.Split(strings.TrimSpace(run(t, compileText(t, program+"}", []string{"-I" + prefix + "/include"}))), "\n")
}

// declarations returns types and prototypes, without what may change: the list of enumerators, and the names of parameters.
func declarations(header string) (lines []string) {
	header = replace(replace(header, `(?m)^(#.*|extern "C" \{|\})$`, ""), enumeration, "enum")
	for _, line := range matches(`((?:[^;{]|\{[^}]*\})+);`, header) {
		line = strings.Join(strings.Fields(line), " ")
		if !strings.HasPrefix(line, "typedef") {
			line = replace(line, `(?: |(\*))\w+([,)[])`, "$1$2")
		}
		lines = append(lines, line)
	}
	return lines
}
