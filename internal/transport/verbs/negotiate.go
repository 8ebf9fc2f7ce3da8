package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A stream is set up over a socket, and both ends take the same steps. They greet each other with their ports.
// Then, in each round of the pairing, they open a queue pair for each candidate, connect those, and try a write on each.
// After each step they tell each other which candidates are left.

// probeSize is two of the largest packets, which a switch with a smaller MTU would drop.
const probeSize = 8 << 10

// negotiation is a stream in the making.
type negotiation struct {
	provider *Provider
	socket   net.Conn
	terms    transport.Terms
	self     int // this end's index in a pair

	stream  *Stream // nil if this end has no ports to offer
	ports   []Port
	pairing pairing
	hasTime bool // at both ends

	rails            []*rail  // of this round, by candidate; nil for one that has failed
	troubles, untold []string // why pairs have failed, and those reasons that the peer has yet to hear
}

// Negotiate implements transport.Provider.
func (p *Provider) Negotiate(ctx context.Context, socket net.Conn, terms transport.Terms) (transport.Stream, error) {
	n := &negotiation{provider: p, socket: socket, terms: terms, self: 1, hasTime: true}
	if terms.Dialed {
		n.self = 0
	}
	err := n.greet()
	for err == nil && n.hasTime {
		candidates := n.pairing.next()
		if len(candidates) == 0 {
			break
		}
		err = n.try(ctx, candidates)
	}
	if err == nil && n.pairing.kept == nil {
		err = n.unusable("the two hosts have no ports of one kind")
	}
	if err != nil {
		n.drop(func(int) bool { return true })
		if n.stream != nil {
			n.stream.Close()
		}
		return nil, err
	}
	return n.finish(), nil
}

// unusable returns the error for both ends. It gives the first few troubles, or else the reason that it is given.
func (n *negotiation) unusable(reason string) error {
	return &transport.UnusableError{Kind: kind.RDMA, Reason: cmp.Or(summary(n.troubles), reason)}
}

func summary(troubles []string) string {
	const most = 4
	if len(troubles) > most {
		troubles = append(troubles[:most:most], fmt.Sprintf("and %d more", len(troubles)-most))
	}
	return strings.Join(troubles, "; ")
}

// fine reports whether err is nil, and otherwise records it among the troubles.
func (n *negotiation) fine(err error) bool {
	if err != nil {
		n.troubles = append(n.troubles, err.Error())
		n.untold = append(n.untold, err.Error())
	}
	return err == nil
}

// exchange sends a message and reads the peer's. They are small, so the two writes do not wait for each other.
func (n *negotiation) exchange(ours, theirs wire.Message) error {
	if err := wire.Write(n.socket, ours); err != nil {
		return err
	}
	return wire.Read(n.socket, theirs)
}

// tell returns the troubles that the peer has yet to hear.
func (n *negotiation) tell() string {
	text := summary(n.untold)
	n.untold = nil
	return text
}

func (n *negotiation) hear(trouble string) {
	if trouble != "" {
		n.troubles = append(n.troubles, "at the peer, "+trouble)
	}
}

func (n *negotiation) greet() error {
	ours, theirs := greeting{MinGrade: n.terms.MinGrade, Urgent: n.terms.Urgent}, greeting{}
	if n.fine(n.terms.Veto) {
		n.fine(n.prepare(&ours))
	}
	ours.Trouble = n.tell()
	if err := n.exchange(&ours, &theirs); err != nil {
		return err
	}
	n.hear(theirs.Trouble)
	n.terms.Urgent = ours.Urgent || theirs.Urgent
	if ours.Ports == nil || theirs.Ports == nil {
		return n.unusable("the peer has no ports")
	}
	n.stream.adopt(theirs.Ring, theirs.RingSize)
	n.pairing.ports[n.self], n.pairing.ports[1-n.self] = ours.Ports, theirs.Ports
	if n.pairing.hopedGrade() < max(ours.MinGrade, theirs.MinGrade) {
		return n.unusable("no better ports are up")
	}
	return nil
}

// prepare makes the stream's memory, and fills in this end's greeting.
func (n *negotiation) prepare(ours *greeting) (err error) {
	if n.ports, err = n.provider.scan(); err != nil {
		return err
	}
	assignment := n.provider.assign(n.provider.claim(), n.ports)
	gbps := 0
	for _, i := range assignment.Taken {
		gbps += n.ports[i].Gbps
	}
	if n.stream, err = n.provider.newStream(n.provider.RingSize, gbps); err != nil {
		return err
	}
	ours.Ring, ours.RingSize = uint64(addressOf(&n.stream.exposed.Bytes[0])), len(n.stream.in.ring)
	for i := range n.ports {
		facts := n.ports[i].facts()
		facts.Own, facts.Taken = slices.Contains(assignment.Own, i), slices.Contains(assignment.Taken, i)
		ours.Ports = append(ours.Ports, facts)
		if facts.Own && !facts.Up {
			n.fine(fmt.Errorf("%s %w", facts.Name, n.ports[i].down))
		}
	}
	return nil
}

func (p *Port) facts() portFacts {
	return portFacts{Name: p.Name, Gbps: p.Gbps, GID: p.GID.As16(), LID: p.lid, Ethernet: p.Ethernet, Up: p.isUp(), Slow: p.Slow}
}

// try runs one round, and adds the rails that work to the stream.
func (n *negotiation) try(ctx context.Context, candidates []pair) error {
	theirs, err := n.open(candidates)
	if err != nil {
		return err
	}
	for i, err := range connectAll(ctx, n.rails, theirs, n.terms.Urgent) {
		if !n.fine(err) {
			n.rails[i] = nil // connectAll closes it
		}
	}
	if err := n.compare(ctx); err != nil {
		return err
	}
	n.probe()
	if err := n.compare(ctx); err != nil {
		return err
	}
	n.drop(func(i int) bool { return !n.pairing.keep(candidates[i]) })
	for _, r := range n.rails {
		if r != nil {
			n.stream.add(r)
		}
	}
	n.rails = nil
	return nil
}

// open opens a rail for each candidate, and returns the peer's ends of those.
func (n *negotiation) open(candidates []pair) ([]endpoint, error) {
	n.rails = make([]*rail, len(candidates))
	ours, theirs := endpoints{make([]endpoint, len(candidates))}, endpoints{}
	for i, c := range candidates {
		port := &n.ports[c[n.self]]
		if r, err := n.stream.openRail(port, n.terms.Peer, n.terms.Wake); err != nil {
			n.fine(fmt.Errorf("%s: %w", port.Name, err))
		} else {
			n.rails[i], ours.List[i] = r, r.own
		}
	}
	if err := n.exchange(&ours, &theirs); err != nil {
		return nil, err
	}
	if len(theirs.List) != len(candidates) {
		return nil, wire.ErrMalformed
	}
	for i, c := range candidates {
		theirs.List[i].port = n.pairing.ports[1-n.self][c[1-n.self]]
	}
	n.drop(func(i int) bool { return theirs.List[i].Reads == 0 })
	return theirs.List, nil
}

// drop closes those of this round's rails that are unwanted.
func (n *negotiation) drop(unwanted func(candidate int) bool) {
	for i, r := range n.rails {
		if r != nil && unwanted(i) {
			r.close()
			n.rails[i] = nil
		}
	}
}

// compare tells the peer which rails are left, and drops those that the peer has dropped.
func (n *negotiation) compare(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	ours, theirs := outcome{Trouble: n.tell(), HasTime: time.Until(deadline) > n.provider.ProbeLimit}, outcome{}
	for _, r := range n.rails {
		ours.Passed = append(ours.Passed, r != nil)
	}
	if err := n.exchange(&ours, &theirs); err != nil {
		return err
	}
	if len(theirs.Passed) != len(n.rails) {
		return wire.ErrMalformed
	}
	n.hear(theirs.Trouble)
	n.hasTime = ours.HasTime && theirs.HasTime
	n.drop(func(i int) bool { return !theirs.Passed[i] })
	return nil
}

// probe drops the rails on which a write is not acknowledged.
func (n *negotiation) probe() {
	s := n.stream
	n.drop(func(i int) bool {
		r := n.rails[i]
		r.stageWrite(s.out.ring[:probeSize], s.out.remote+tableSize, noticeOf(probeNotice, 0))
		return !n.fine(r.flush(true))
	})
	errs := awaitCompletion(n.rails, s.hear, n.provider.ProbeLimit)
	n.drop(func(i int) bool { return !n.fine(errs[i]) })
}

// finish readies the stream for use.
func (n *negotiation) finish() *Stream {
	s := n.stream
	s.grade, s.bestGrade = n.pairing.grade(), n.pairing.bestGrade()
	if n.troubles != nil && s.grade < s.bestGrade {
		s.degraded = errors.New(summary(n.troubles))
	}
	if gpu := n.provider.GPU; gpu != nil {
		s.reachesGPU = !slices.ContainsFunc(s.rails, func(r *rail) bool { return n.provider.reachesGPU(&r.Port, gpu()) != nil })
	}
	return s
}
