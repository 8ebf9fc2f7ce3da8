//go:build cgo

package main

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tutti-ccl/tutti/internal/parse"
)

// confVariables has what NCCL's files set, once they have been read. It is not put into
// the process's environment, where the change could crash a thread that is in getenv.
var confVariables atomic.Pointer[[]variable]

var loadConfFiles = sync.OnceFunc(func() {
	confVariables.Store(new(readConfFiles(ncclVariable("NCCL_CONF_FILE"), getenv("HOME"), "/etc/nccl.conf")))
})

// readConfFiles returns the variables of the user's file, which is the named one if there is one, and then those of the system's.
func readConfFiles(named, home, system string) (variables []variable) {
	if named != "" {
		variables = readConfFile(named, true)
	} else if home != "" {
		variables = readConfFile(filepath.Join(home, ".nccl.conf"), false)
	}
	return append(variables, readConfFile(system, false)...)
}

// withVariables adds variables to an environment. The first value of each stays, even an empty one.
func withVariables(entries []string, variables []variable) []string {
	for _, v := range variables {
		if !slices.ContainsFunc(entries, func(entry string) bool { return strings.HasPrefix(entry, v.name+"=") }) {
			entries = append(entries, v.name+"="+v.value)
		}
	}
	return entries
}

func readConfFile(path string, mustExist bool) []variable {
	content, err := os.ReadFile(path)
	if err == nil {
		content, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	}
	if err != nil {
		if mustExist || !errors.Is(err, fs.ErrNotExist) {
			slog.Warn("tutti: ignoring a file of NCCL's variables that cannot be read", "file", path, "error", err)
		}
		return nil
	}
	variables, unclear := parseConf(string(content))
	if unclear != nil { // their text is not shown, since it may hold a secret
		slog.Warn("tutti: ignoring lines that are not NAME=value", "file", path, "lines", unclear)
	}
	return variables
}

type variable struct{ name, value string }

var (
	lineEnd    = regexp.MustCompile(`\r*\n|\r`)
	assignment = regexp.MustCompile(`^(?:export\s+)?(\w+)[\s\p{Zs}]*=(.*)$`)
	// commented matches a value, in quotes or not, and the comment after it.
	commented = regexp.MustCompile(`^(\s*"[^"]*"|\s*'[^']*'|.*?)(?:\s+#.*)?$`)
)

// parseConf returns a file's variables in their order, and the numbers of the lines that it cannot read.
func parseConf(text string) (variables []variable, unclear []int) {
	for i, line := range lineEnd.Split(text, -1) {
		line = parse.Trim(line)
		if line == "" || line[0] == '#' {
			continue
		}
		match := assignment.FindStringSubmatch(line)
		if match == nil {
			unclear = append(unclear, i+1)
			continue
		}
		name, value := strings.ToUpper(match[1]), unquote(commented.FindStringSubmatch(match[2])[1])
		// Other variables are for NCCL's plugins, which tutti does not load.
		if strings.HasPrefix(name, "NCCL_") || strings.HasPrefix(name, "TUTTI_") {
			variables = append(variables, variable{name, value})
		}
	}
	return variables, unclear
}
