package main

// extern char **environ;
import "C"

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"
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
	"github.com/tutti-ccl/tutti/internal/transport/kind"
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
	leadingNumber  = regexp.MustCompile(`^[-+]?(0x[0-9a-f]+|[0-9]+)`)
	warnedOfValues sync.Map // by name
)

// leadingInteger reads the number at the start of a text, in any of C's bases.
func leadingInteger(text string) (int, error) {
	number, err := strconv.ParseInt(leadingNumber.FindString(plainValue(text)), 0, 32)
	return int(number), err
}

// ncclNumber reads a variable that NCCL takes as an integer. Like NCCL it ignores what follows the
// number, and runs with any value. The usual words for a switch count as 0 and 1.
func ncclNumber(name string, unset int) int {
	text := ncclVariable(name)
	if text == "" {
		return unset
	}
	number, err := leadingInteger(text)
	if err == nil {
		return number
	}
	warnOfValue(name, "a whole number")
	return unset
}

// warnOfValue says that a variable's value is not what was wanted, once in the life of the process.
func warnOfValue(name, wanted string) {
	if _, before := warnedOfValues.LoadOrStore(name, true); !before {
		slog.Warn("tutti: ignoring a variable, from the environment or from nccl.conf, that is not "+wanted,
			"name", name, "value", ncclVariable(name))
	}
}

// environment returns the options that the variables stand for now. One of tutti's wins over its counterpart of NCCL's.
func environment() (options []tutti.Option, err error) {
	loadConfFiles()
	variables := settings.ReadEnvironment()
	var badRoute error // of a variable that matters only if RDMA is on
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
		if name := routeVariables[s]; value == "" && name != "" {
			value, err = chosenRoute(name, s)
			badRoute = cmp.Or(badRoute, err)
		}
		options = append(options, tutti.Option(settings.Give(s, value)))
	}
	if _, known := logLevels[strings.ToUpper(ncclVariable("NCCL_DEBUG"))]; known {
		announce()
	}
	// The stand-in for a secret leaves the secret's file unread, since that may be a pipe.
	values, err := settings.Resolve(nil, append(slices.Clone(options), tutti.WithSecret("unused")))
	if err != nil {
		return options, nil //nolint:nilerr // the call that takes the options reports the bad one
	}
	if badRoute != nil && values.Transports.Has(kind.RDMA) {
		return nil, badRoute
	}
	warnOfUnhonoured(values)
	return options, nil
}

// counterparts gives the value that NCCL's variables ask for a setting, or "" for its default.
var counterparts = map[*settings.Setting]func() (string, error){
	settings.HostID:      func() (string, error) { return ncclVariable("NCCL_HOSTID"), nil },
	settings.Log:         func() (string, error) { return logLevels[strings.ToUpper(ncclVariable("NCCL_DEBUG"))], nil },
	settings.RDMADevices: func() (string, error) { return chosenPorts(), nil },
	settings.Interfaces:  chosenInterfaces,
	settings.RDMAGID:     func() (string, error) { return chosenRoute("NCCL_IB_GID_INDEX", settings.RDMAGID) },
	settings.RDMATimeout: func() (string, error) { return clamped("NCCL_IB_TIMEOUT", settings.MaxRDMATimeout), nil },
	settings.RDMARetries: func() (string, error) { return clamped("NCCL_IB_RETRY_CNT", settings.MaxRDMARetries), nil },
	settings.GPUDirect:   func() (string, error) { return chosenGPUDirect().String(), nil },
	settings.Transport:   chosenTransports,
	settings.IPC:         chosenIPC,
}

// routeVariables has further counterparts. A bad value of one is an error only if RDMA is on, since NCCL would not read it otherwise.
var routeVariables = map[*settings.Setting]string{
	settings.RDMATrafficClass: "NCCL_IB_TC",
	settings.RDMAServiceLevel: "NCCL_IB_SL",
	settings.RDMAPKeyIndex:    "NCCL_IB_PKEY",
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

// chosenRoute reads a number that decides which way RDMA traffic goes, and for which -1 means unset.
// It refuses a value that the setting would refuse, since to guess would send the traffic another way.
func chosenRoute(name string, s *settings.Setting) (string, error) {
	text := ncclVariable(name)
	value := text
	if number, err := leadingInteger(text); err == nil {
		value = strconv.Itoa(number)
	}
	if value == "" || value == "-1" {
		return "", nil
	}
	if err := s.Check(value); err != nil {
		return "", invalid("%s is %q: %v", name, text, err)
	}
	return value, nil
}

// clamped reads a limit on waiting, which NCCL hands to the driver unchecked. Job scripts have values beyond the
// range, and mean "as much as possible" by them. That goes for a negative one too, which NCCL takes as unsigned.
func clamped(name string, most int) string {
	const unset = math.MinInt
	number := ncclNumber(name, unset)
	if number == unset {
		return ""
	}
	if number < 0 || number > most {
		number = most
	}
	return strconv.Itoa(number)
}

// chosenGPUDirect reads the greatest distance between an adapter and a GPU at which NCCL would use GPUDirect RDMA.
func chosenGPUDirect() settings.Switch {
	const phb = 3 // in NCCL's numbers for distances, of which any higher one is SYS
	const name = "NCCL_NET_GDR_LEVEL"
	level := plainValue(ncclVariable(name))
	number, err := leadingInteger(level)
	switch {
	case level == "loc", err == nil && number == 0:
		return settings.Off
	case level == "phb", level == "sys", err == nil && number >= phb:
		return settings.On
	case err != nil && !slices.Contains([]string{"", "nvl", "nvb", "c2c", "pix", "pxb", "p2c", "pxn"}, level):
		warnOfValue(name, "a distance such as LOC, PXB or SYS")
	}
	return settings.Auto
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
