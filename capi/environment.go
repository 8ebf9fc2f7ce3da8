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
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// environ lists C's environment. Go's is a copy from when the core was loaded.
func environ() (entries []string) {
	for entry := C.environ; entry != nil && *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(*entry))) {
		entries = append(entries, C.GoString(*entry))
	}
	return entries
}

func init() { settings.Environ = environ }

func getenv(name string) string { return settings.Getenv(name) }

// environment returns the options that the variables stand for now. One of tutti's wins over its counterpart of NCCL's.
func environment() (options []tutti.Option, err error) {
	variables := settings.ReadEnvironment()
	theirs := map[*settings.Setting]string{settings.HostID: variables.Get("NCCL_HOSTID"), settings.Log: logLevel(variables.Get("NCCL_DEBUG"))}
	if index := variables.Get("NCCL_IB_GID_INDEX"); index != "-1" {
		theirs[settings.RDMAGID] = index
	}
	if filter := variables.Get("NCCL_SOCKET_IFNAME"); filter != "" && variables.Get(settings.Interfaces.Variable) == "" {
		names := interfaces()
		if theirs[settings.Interfaces] = choose(filter, names); theirs[settings.Interfaces] == "" {
			return nil, misused(fmt.Sprintf("NCCL_SOCKET_IFNAME is %q, which leaves none of %v", filter, names))
		}
	}
	disabled := variables.Get("NCCL_IB_DISABLE")
	if filter := variables.Get("NCCL_IB_HCA"); filter != "" && variables.Get(settings.RDMADevices.Variable) == "" {
		if theirs[settings.RDMADevices] = choose(filter, rdmaPorts()); theirs[settings.RDMADevices] == "" {
			disabled = "1"
		}
	}
	if disabled != "" && disabled != "0" {
		theirs[settings.Transport] = "shm,tcp"
	}
	for _, s := range settings.Table {
		value, err := variables.Lookup(s.Variable)
		if err != nil {
			return nil, invalid("%v", err)
		}
		options = append(options, tutti.Option(settings.Give(s, cmp.Or(value, theirs[s]))))
	}
	return options, nil
}

var announce = sync.OnceFunc(func() { fmt.Fprintln(os.Stderr, "NCCL version 2.32.3, as tutti provides it") })

func logLevel(debug string) string {
	level, known := map[string]string{"VERSION": "", "WARN": "warn", "INFO": "info", "ABORT": "info", "TRACE": "debug"}[strings.ToUpper(debug)]
	if known {
		announce()
	}
	return level
}

// choose returns the names that one of NCCL's filters leaves, as a list. A filter is prefixes with commas between, each with an
// optional :port. A ^ before them excludes, and then an = makes them whole names.
func choose(filter string, names []string) string {
	filter, excludes := strings.CutPrefix(filter, "^")
	filter, exact := strings.CutPrefix(filter, "=")
	entries := strings.FieldsFunc(filter, func(r rune) bool { return r == ',' || r == ' ' })
	place := func(name string) int {
		device, port, _ := strings.Cut(name, ":")
		return slices.IndexFunc(entries, func(entry string) bool {
			wanted := append(strings.Split(entry, ":"), "")
			return (device == wanted[0] || !exact && strings.HasPrefix(device, wanted[0])) && (wanted[1] == "" || wanted[1] == port)
		})
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return place(name) >= 0 == excludes })
	// Loopback, which an exclusion seldom names, serves only if nothing else does.
	rank := func(name string) int { return place(name) + map[bool]int{true: 1}[excludes && name == "lo"] }
	slices.SortStableFunc(names, func(a, b string) int { return rank(a) - rank(b) })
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

var warnOfNoSecret = sync.OnceFunc(func() {
	slog.Warn("tutti: NCCL_COMM_ID has no secret, so whoever can reach it can join: set TUTTI_SECRET")
})

// fixedMeeting returns the options of ranks that meet at NCCL_COMM_ID.
func fixedMeeting(address string, size, rank int) []tutti.Option {
	options := []tutti.Option{tutti.WithRendezvous(cmp.Or(getenv(settings.Rendezvous.Variable), address)), tutti.WithSize(size), tutti.WithRank(rank)}
	if values, err := settings.Resolve(nil, options); err != nil || values.EnsureSecret() == nil || values.TLS {
		return options
	}
	warnOfNoSecret()
	return append(options, tutti.WithSecret("NCCL_COMM_ID"))
}
