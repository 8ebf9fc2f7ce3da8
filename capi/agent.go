package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// agent is what a tuttiAgent_t stands for.
type agent struct {
	*transfer.Agent
	regions handleSet
}

var agents = table[agent]{what: "agent"}

//export coreListen
func coreListen(self *C.caller, out *C.uintptr_t, address, secret *C.char) C.ncclResult_t {
	return produce(self, out, func() error {
		options, err := environment()
		if err != nil {
			return err
		}
		if secret != nil {
			options = append(options, tutti.WithSecret(C.GoString(secret)))
		}
		a, err := transfer.Listen(C.GoString(address), options...)
		if err == nil {
			*out = agents.add(&agent{Agent: a})
		}
		return err
	})
}

//export coreAddress
func coreAddress(self *C.caller, handle C.uintptr_t, address *C.char) C.ncclResult_t {
	return with(self, &agents, handle, func(a *agent) error {
		if address == nil {
			return errNullOutput
		}
		putString(address, C.TUTTI_ADDRESS_BYTES, a.Address())
		return nil
	})
}

//export coreCloseAgent
func coreCloseAgent(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return serve(self, func() error {
		a, err := agents.take(handle)
		if err != nil {
			return err
		}
		for r := range a.regions.takeAll() {
			dropRegion(r)
		}
		defer settleGPUs()
		return a.Close()
	})
}

func addressesAt(peers **C.char, count C.int) (addresses []string, err error) {
	if count < 0 || count > 0 && peers == nil {
		return nil, invalid("%d peers at %p", count, peers)
	}
	for _, peer := range unsafe.Slice(peers, count) {
		addresses = append(addresses, C.GoString(peer))
	}
	return addresses, nil
}

// forPeers runs a call that has a result for each of some peers.
func forPeers(self *C.caller, handle C.uintptr_t, peers **C.char, count C.int, results *C.ncclResult_t,
	call func(*transfer.Agent, context.Context, ...string) []error,
) C.ncclResult_t {
	return with(self, &agents, handle, func(a *agent) error {
		addresses, err := addressesAt(peers, count)
		if err != nil {
			return err
		}
		ctx, cancel := contextOf(self)
		defer cancel()
		errs := call(a.Agent, ctx, addresses...)
		for i := 0; i < len(errs) && results != nil; i++ {
			unsafe.Slice(results, count)[i] = resultOf(errs[i])
		}
		return cmp.Or(errs...)
	})
}

//export coreLink
func coreLink(self *C.caller, handle C.uintptr_t, peers **C.char, count C.int, results *C.ncclResult_t) C.ncclResult_t {
	return forPeers(self, handle, peers, count, results, (*transfer.Agent).Link)
}

//export coreStartLink
func coreStartLink(self *C.caller, handle C.uintptr_t, peers **C.char, count C.int, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		a, agentErr := agents.get(handle)
		addresses, err := addressesAt(peers, count)
		if err = cmp.Or(agentErr, err); err != nil {
			return err
		}
		ctx, cancel := cancellable(self)
		*out = requests.add(inBackground(func() error {
			defer cancel()
			return cmp.Or(a.Link(ctx, addresses...)...)
		}, cancel))
		return nil
	})
}

//export coreUnlink
func coreUnlink(self *C.caller, handle C.uintptr_t, peers **C.char, count, force C.int, results *C.ncclResult_t) C.ncclResult_t {
	return forPeers(self, handle, peers, count, results, func(a *transfer.Agent, ctx context.Context, addresses ...string) []error {
		if force == 0 {
			return a.Unlink(ctx, addresses...)
		}
		a.ForceUnlink(addresses...)
		return make([]error, len(addresses))
	})
}

//export corePeers
func corePeers(self *C.caller, handle C.uintptr_t, into *C.tuttiPeer_t, room C.size_t, count *C.size_t) C.ncclResult_t {
	return with(self, &agents, handle, func(a *agent) error {
		if count == nil || into == nil && room > 0 {
			return errNullOutput
		}
		peers := a.Peers()
		*count = C.size_t(len(peers))
		described := unsafe.Slice(into, min(room, *count))
		for i := range described {
			p, out := &peers[i], &described[i]
			*out = C.tuttiPeer_t{
				recoveries: C.uint64_t(p.Stats.Recoveries), failovers: C.uint64_t(p.Stats.Failovers),
				bytesSent: C.uint64_t(p.Stats.BytesSent), bytesReceived: C.uint64_t(p.Stats.BytesReceived),
			}
			putString(&out.address[0], len(out.address), p.Address)
			putString(&out.state[0], len(out.state), p.State)
			putString(&out.transport[0], len(out.transport), p.Transport)
			putString(&out.rails[0], len(out.rails), strings.Join(p.Rails, ","))
		}
		return nil
	})
}

//export coreStats
func coreStats(self *C.caller, handle C.uintptr_t, into *C.tuttiAgentStats_t) C.ncclResult_t {
	return with(self, &agents, handle, func(a *agent) error {
		if into == nil {
			return errNullOutput
		}
		s := a.Stats()
		*into = C.tuttiAgentStats_t{
			peers: C.uint64_t(len(a.Peers())), links: C.uint64_t(s.Link.Successes), failedLinks: C.uint64_t(s.Link.Failures),
			unlinks: C.uint64_t(s.Unlink.Successes), failedUnlinks: C.uint64_t(s.Unlink.Failures), recoveries: C.uint64_t(s.Recoveries),
			failovers: C.uint64_t(s.Failovers), bytesSent: C.uint64_t(s.BytesSent), bytesReceived: C.uint64_t(s.BytesReceived),
		}
		return nil
	})
}

//export coreNextEvent
func coreNextEvent(self *C.caller, handle C.uintptr_t, into *C.tuttiEvent_t, milliseconds C.int64_t) C.ncclResult_t {
	return with(self, &agents, handle, func(a *agent) error {
		if into == nil {
			return errNullOutput
		}
		ctx, cancel := waitContext(milliseconds)
		defer cancel()
		e, err := a.NextEvent(ctx)
		if errors.Is(err, context.DeadlineExceeded) {
			return errInProgress
		}
		into.kind, into.reason = C.tuttiEventKind_t(e.Kind), reasonOf(e.Err)
		putString(&into.peer[0], len(into.peer), e.Peer)
		putString(&into.region[0], len(into.region), e.Region)
		if e.Kind == transfer.Expired {
			e.Note = []byte(e.Grant)
		}
		into.noteSize = C.size_t(copy(unsafe.Slice((*byte)(unsafe.Pointer(&into.note)), len(into.note)), e.Note))
		return err
	})
}

//export coreLookup
func coreLookup(self *C.caller, handle C.uintptr_t, peer, name *C.char, into *C.tuttiHandle_t) C.ncclResult_t {
	return with(self, &agents, handle, func(a *agent) error {
		if into == nil {
			return errNullOutput
		}
		ctx, cancel := contextOf(self)
		defer cancel()
		h, err := a.Lookup(ctx, C.GoString(peer), C.GoString(name))
		putHandle(into, h)
		return err
	})
}
