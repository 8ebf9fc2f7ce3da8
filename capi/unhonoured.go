//go:build cgo

package main

import (
	"slices"
	"strconv"
	"sync"

	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// unhonoured is a variable of NCCL's that changes safety or routing there, and has no effect here.
type unhonoured struct {
	name     string
	harmless []string          // values that ask for what tutti does anyway, as plainValue spells them
	instead  *settings.Setting // tutti's nearest setting, if it has one
	ofRDMA   bool              // it means nothing where RDMA is off
}

var off = []string{"0"}

// unhonouredVariables leaves out those that only tune NCCL: its algorithms, buffers,
// threads and picture of the topology, and the details of how it uses GPUDirect RDMA. It also
// leaves out those that turn off what tutti never uses, such as NVLS and the cuMem allocator.
var unhonouredVariables = []unhonoured{
	// Paths within a host.
	{name: "NCCL_P2P_LEVEL", harmless: []string{"loc", "0", "sys", "4", "5"}, instead: settings.IPC},
	{name: "NCCL_P2P_DIRECT_DISABLE", harmless: off, instead: settings.IPC},
	{name: "NCCL_SHM_DISABLE", harmless: off, instead: settings.Transport},

	// The choice of a network.
	{name: "NCCL_NET", harmless: []string{"socket"}, instead: settings.Transport},
	{name: "NCCL_NET_PLUGIN", harmless: []string{"none"}},
	{name: "NCCL_MNNVL_ENABLE", harmless: []string{"0", "2"}},
	{name: "NCCL_SOCKET_FAMILY", instead: settings.Advertised},
	{name: "NCCL_OOB_NET_ENABLE", harmless: off, instead: settings.Interfaces},
	{name: "NCCL_OOB_NET_IFNAME", instead: settings.Interfaces},

	// Routes, partitions and classes of service on an RDMA fabric.
	{name: "NCCL_CROSS_NIC", harmless: []string{"1", "2"}, instead: settings.RDMADevices, ofRDMA: true},
	{name: "NCCL_IB_SUBNET_AWARE_ROUTING", harmless: off, instead: settings.RDMADevices, ofRDMA: true},
	{name: "NCCL_IB_ADDR_FAMILY", harmless: []string{"af_inet"}, instead: settings.RDMAGID, ofRDMA: true},
	{name: "NCCL_IB_ADDR_RANGE", instead: settings.RDMAGID, ofRDMA: true},
	{name: "NCCL_IB_ROCE_VERSION_NUM", harmless: []string{"2"}, instead: settings.RDMAGID, ofRDMA: true},
	{name: "NCCL_IB_ROUTABLE_FLID_GID_INDEX", instead: settings.RDMAGID, ofRDMA: true},
	{name: "NCCL_IB_PKEY_VALUE", harmless: []string{"-1"}, instead: settings.RDMAPKeyIndex, ofRDMA: true},
	{name: "NCCL_IB_FIFO_TC", harmless: []string{"-1"}, instead: settings.RDMATrafficClass, ofRDMA: true},
	{name: "NCCL_IB_PCI_RELAXED_ORDERING", harmless: []string{"1", "2"}, ofRDMA: true},
	{name: "NCCL_IBVERBS_LIB", ofRDMA: true},

	// Safety: who may connect, deadlocks between communicators, and a source of further variables.
	{name: "NCCL_SOCKET_MAGIC", instead: settings.Secret},
	{name: "NCCL_LAUNCH_ORDER_IMPLICIT", harmless: off},
	{name: "NCCL_ENV_PLUGIN", harmless: []string{"none"}},
}

// plainValue gives each value one spelling: a switch as 0 or 1, a number in decimal, and a word in lower case.
func plainValue(text string) string {
	if on, err := parse.Bool(text); err == nil {
		return map[bool]string{false: "0", true: "1"}[on]
	}
	if number, err := strconv.ParseInt(text, 0, 64); err == nil {
		return strconv.FormatInt(number, 10)
	}
	return parse.Squeeze(text)
}

// matters reports whether the variable asks for something that the user will not get.
func (u unhonoured) matters(values *settings.Values) bool {
	value := ncclVariable(u.name)
	switch {
	case value == "" || slices.Contains(u.harmless, plainValue(value)):
		return false
	case u.ofRDMA && !values.Transports.Has(kind.RDMA), u.instead == settings.IPC && !values.IPC:
		return false
	case u.instead == settings.RDMATrafficClass && plainValue(value) == strconv.Itoa(values.RDMATrafficClass):
		return false // all of tutti's RDMA traffic has that class
	}
	return u.instead == nil || getenv(u.instead.Variable) == ""
}

var warnedOf sync.Map // by name

// warnOfUnhonoured gives one warning for each variable that matters, in the life of the process.
func warnOfUnhonoured(values *settings.Values) {
	for _, u := range unhonouredVariables {
		if !u.matters(values) {
			continue
		}
		if _, before := warnedOf.LoadOrStore(u.name, true); before {
			continue
		}
		details := []any{"name", u.name}
		if u.instead != nil {
			details = append(details, "see", u.instead.Variable)
		}
		values.Log.Warn("tutti: ignoring a variable that would change NCCL's routing or safety", details...)
	}
}
