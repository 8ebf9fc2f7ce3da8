package main

// extern char **environ;
import "C"

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// environ lists C's environment, and what NCCL's files add to it. Go's environment is a copy from when the core was loaded.
func environ() (entries []string) {
	for entry := C.environ; entry != nil && *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(*entry))) {
		entries = append(entries, C.GoString(*entry))
	}
	if variables := confVariables.Load(); variables != nil {
		return withVariables(entries, *variables)
	}
	return entries
}

func init() { settings.Environ = environ }

func getenv(name string) string { return settings.Getenv(name) }

// ncclVariable returns the value of one of NCCL's variables.
func ncclVariable(name string) string { return unquote(getenv(name)) }

// unquote removes the space and the quotes around a value. An env file keeps quotes that a shell would have taken off.
func unquote(text string) string {
	text = parse.Trim(text)
	for _, quotes := range [][2]string{{`"`, `"`}, {"'", "'"}, {"“", "”"}, {"‘", "’"}} {
		rest, opens := strings.CutPrefix(text, quotes[0])
		inner, closes := strings.CutSuffix(rest, quotes[1])
		if opens && closes {
			return parse.Trim(inner)
		}
	}
	return text
}

var (
	leadingNumber   = regexp.MustCompile(`^[-+]?(0x[0-9a-f]+|[0-9]+)`)
	warnedOfNumbers sync.Map // by name
)

// ncclNumber reads a variable that NCCL takes as an integer. Like NCCL it ignores what follows the
// number, and runs with any value. The usual words for a switch count as 0 and 1.
func ncclNumber(name string, unset int) int {
	text := ncclVariable(name)
	if text == "" {
		return unset
	}
	number, err := strconv.ParseInt(leadingNumber.FindString(plainValue(text)), 0, 32)
	if err == nil {
		return int(number)
	}
	if _, before := warnedOfNumbers.LoadOrStore(name, true); !before {
		slog.Warn("tutti: ignoring a variable, from the environment or from nccl.conf, that is not a whole number",
			"name", name, "value", text)
	}
	return unset
}

// environment returns the options that the variables stand for now. One of tutti's wins over its counterpart of NCCL's.
func environment() (options []tutti.Option, err error) {
	loadConfFiles()
	variables := settings.ReadEnvironment()
	for _, s := range settings.Table {
		value, err := variables.Lookup(s.Variable)
		if err != nil {
			return nil, invalid("%v", err)
		}
		if counterpart := counterparts[s]; value == "" && counterpart != nil {
			value, err = counterpart()
		}
		if err != nil {
			return nil, err
		}
		options = append(options, tutti.Option(settings.Give(s, value)))
	}
	if _, known := logLevels[strings.ToUpper(ncclVariable("NCCL_DEBUG"))]; known {
		announce()
	}
	// The stand-in for a secret leaves the secret's file unread, since that may be a pipe.
	values, err := settings.Resolve(nil, append(slices.Clone(options), tutti.WithSecret("unused")))
	if err == nil { // otherwise the call that takes the options reports the bad one
		warnOfUnhonoured(values)
	}
	return options, nil
}

// counterparts gives the value that NCCL's variables ask for a setting, or "" for its default.
var counterparts = map[*settings.Setting]func() (string, error){
	settings.HostID:      func() (string, error) { return ncclVariable("NCCL_HOSTID"), nil },
	settings.Log:         func() (string, error) { return logLevels[strings.ToUpper(ncclVariable("NCCL_DEBUG"))], nil },
	settings.RDMADevices: func() (string, error) { return chosenPorts(), nil },
	settings.Interfaces:  chosenInterfaces,
	settings.RDMAGID:     chosenGID,
	settings.Transport:   chosenTransports,
	settings.IPC:         chosenIPC,
}

func chosenInterfaces() (string, error) {
	filter := ncclVariable("NCCL_SOCKET_IFNAME")
	if filter == "" {
		return "", nil
	}
	names := interfaces()
	chosen := choose(filter, names)
	if chosen == "" {
		return "", misused(fmt.Sprintf("NCCL_SOCKET_IFNAME is %q, which leaves none of %v", filter, names))
	}
	return chosen, nil
}

func chosenPorts() string {
	filter := ncclVariable("NCCL_IB_HCA")
	if filter == "" {
		return ""
	}
	return choose(filter, rdmaPorts())
}

// chosenGID leaves text that is no number to the setting, which refuses it. To guess would send the traffic another way.
func chosenGID() (string, error) {
	text := ncclVariable("NCCL_IB_GID_INDEX")
	index := cmp.Or(leadingNumber.FindString(plainValue(text)), text)
	if index == "-1" {
		return "", nil
	}
	return index, nil
}

func chosenTransports() (string, error) {
	disabled := ncclNumber("NCCL_IB_DISABLE", 0)
	noPortLeft := ncclVariable("NCCL_IB_HCA") != "" && getenv(settings.RDMADevices.Variable) == "" && chosenPorts() == ""
	if disabled != 0 || noPortLeft || plainValue(ncclVariable("NCCL_NET")) == "socket" {
		return "shm,tcp", nil
	}
	return "", nil
}

func chosenIPC() (string, error) {
	disabled := ncclNumber("NCCL_P2P_DISABLE", 0)
	level := plainValue(ncclVariable("NCCL_P2P_LEVEL"))
	if disabled != 0 || level == "loc" || level == "0" {
		return "off", nil
	}
	return "", nil
}

var announce = sync.OnceFunc(func() { fmt.Fprintln(os.Stderr, "NCCL version 2.32.3, as tutti provides it") })

// logLevels has the value of TUTTI_LOG for each of NCCL_DEBUG that prints the version.
var logLevels = map[string]string{"VERSION": "", "WARN": "warn", "ATTN": "warn", "INFO": "info", "ABORT": "info", "TRACE": "debug"}

// choose returns the names that one of NCCL's filters leaves, as a list. A filter is prefixes with commas between, each with an
// optional :port. A ^ before them excludes, and then an = makes them whole names.
func choose(filter string, names []string) string {
	filter, excludes := strings.CutPrefix(filter, "^")
	filter, exact := strings.CutPrefix(filter, "=")
	entries := strings.FieldsFunc(filter, func(r rune) bool { return r == ',' || r == ' ' })
	position := func(name string) int {
		device, port, _ := strings.Cut(name, ":")
		return slices.IndexFunc(entries, func(entry string) bool {
			wanted := append(strings.Split(entry, ":"), "")
			return (device == wanted[0] || !exact && strings.HasPrefix(device, wanted[0])) && (wanted[1] == "" || wanted[1] == port)
		})
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return position(name) >= 0 == excludes })
	// Loopback, which an exclusion seldom names, serves only if nothing else does.
	order := func(name string) int {
		if excludes && name == "lo" {
			return position(name) + 1
		}
		return position(name)
	}
	slices.SortStableFunc(names, func(a, b string) int { return order(a) - order(b) })
	return strings.Join(names, ",")
}

func interfaces() (names []string) {
	all, _ := net.Interfaces() // none is an error of the caller's
	for _, i := range all {
		if i.Flags&net.FlagUp != 0 {
			names = append(names, i.Name)
		}
	}
	return names
}

func rdmaPorts() (names []string) {
	ports, _ := filepath.Glob("/sys/class/infiniband/*/ports/*")
	for _, port := range ports {
		names = append(names, filepath.Base(filepath.Dir(filepath.Dir(port)))+":"+filepath.Base(port))
	}
	return names
}
