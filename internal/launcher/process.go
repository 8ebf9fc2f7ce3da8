package launcher

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

// process is what /proc shows of a process.
type process struct {
	id, parent string
	name       string
	started    string   // in clock ticks since the boot
	variables  []string // NAME=value, as it was started with them; none if it is another user's
}

// maxAncestors is far more than any chain of launchers and shells. It bounds a walk during which IDs are reused.
const maxAncestors = 128

// ancestry returns this process, its parent and so on, as far as they can be seen.
func ancestry() (ancestors []process) {
	for id := "self"; len(ancestors) < maxAncestors; {
		p, err := readProcess(id)
		if err != nil {
			break
		}
		ancestors = append(ancestors, p)
		id = p.parent
	}
	return ancestors
}

func readProcess(id string) (process, error) {
	content, err := os.ReadFile("/proc/" + id + "/stat")
	if err != nil {
		return process{}, err
	}
	// The name is in parentheses, and may hold any character. The fields after it are those of proc(5) from the third.
	const parentField, startField = 4 - 3, 22 - 3
	number, rest, _ := strings.Cut(string(content), " (")
	end := strings.LastIndexByte(rest, ')')
	fields := strings.Fields(rest[end+1:])
	if end < 0 || len(fields) <= startField {
		return process{}, fmt.Errorf("/proc/%s/stat is cut short", id)
	}
	p := process{id: number, name: rest[:end], parent: fields[parentField], started: fields[startField]}
	p.variables = p.list("environ")
	return p, nil
}

// list returns the strings in one of the process's files, or none if that cannot be read.
func (p process) list(file string) []string {
	content, _ := os.ReadFile("/proc/" + p.id + "/" + file)
	return strings.FieldsFunc(string(content), func(r rune) bool { return r == 0 })
}

func (p process) namespace(kind string) string {
	name, _ := os.Readlink("/proc/" + p.id + "/ns/" + kind) // empty if it is another user's
	return name
}

// identity tells the process from all others on this host, in whichever PID namespace.
func (p process) identity() string { return p.namespace("pid") + p.id + "@" + p.started }

func (p process) isNamed(prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(p.name, prefix) })
}

// position returns the index of the first variable that begins with a prefix, or -1.
func (p process) position(prefix string) int {
	return slices.IndexFunc(p.variables, func(v string) bool { return strings.HasPrefix(v, prefix) })
}

func (p process) getenv(name string) string {
	i := p.position(name + "=")
	if i < 0 {
		return ""
	}
	return strings.TrimSpace(p.variables[i][len(name)+1:])
}

// inheritanceDepth returns the number of processes, starting with this one, through which the present values of some
// variables have been inherited. It is 0 if this process has set them itself. The count goes to the farthest ancestor
// that has them, since a process in between may have overwritten what /proc shows, as setproctitle does.
func inheritanceDepth(ancestors []process, get environment, names ...string) int {
	for i, p := range slices.Backward(ancestors) {
		if environment(p.getenv).join(names...) == get.join(names...) {
			return i + 1
		}
	}
	return 0
}
