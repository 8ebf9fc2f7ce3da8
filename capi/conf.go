package main

// #include <stdlib.h>
import "C"

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tutti-ccl/tutti/internal/parse"
)

// loadConfFiles adds the variables in NCCL's files to the process's environment, as NCCL does. The first value of a variable stays.
// So the environment wins over the user's file, which wins over the system's.
var loadConfFiles = sync.OnceFunc(func() {
	named, home := ncclVariable("NCCL_CONF_FILE"), getenv("HOME")
	if named != "" {
		loadConfFile(named, true)
	} else if home != "" {
		loadConfFile(filepath.Join(home, ".nccl.conf"), false)
	}
	loadConfFile("/etc/nccl.conf", false)
})

func loadConfFile(path string, mustExist bool) {
	content, err := os.ReadFile(path)
	if err == nil {
		content, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	}
	if err != nil {
		if mustExist || !errors.Is(err, fs.ErrNotExist) {
			slog.Warn("tutti: ignoring a file of NCCL's variables that cannot be read", "file", path, "error", err)
		}
		return
	}
	variables, unclear := parseConf(string(content))
	if unclear != nil { // their text is not shown, since it may hold a secret
		slog.Warn("tutti: ignoring lines that are not NAME=value", "file", path, "lines", unclear)
	}
	for _, v := range variables {
		v.setUnlessSet()
	}
}

type variable struct{ name, value string }

func (v variable) setUnlessSet() {
	name, value := C.CString(v.name), C.CString(v.value)
	defer C.free(unsafe.Pointer(name))
	defer C.free(unsafe.Pointer(value))
	C.setenv(name, value, 0)
}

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
