package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A stream is set up over a socket. The dialer offers a queue pair on each of its
// ports, and the acceptor answers each with one of its own, or with none. The
// dialer then tries a write on each path, and says which arrived.

const (
	minRing = 32 << 10
	maxRing = 1 << 20
	// probeSize is two of the largest packets, which a switch with a smaller MTU would drop.
	probeSize = 8 << 10
)

// address is how to reach one end of a rail. The zero value is none.
type address struct {
	Name                string
	Gbps                int
	Ethernet            bool
	GID                 [16]byte
	LID                 uint16
	MTU, Pair, PSN, Key uint64
	Reads               uint64 // that may be in flight
}

func (a address) String() string {
	return fmt.Sprintf("%s (%v, queue pair %d)", a.Name, netip.AddrFrom16(a.GID).Unmap(), a.Pair)
}

// offer is one end's incoming ring and its queue pairs. The acceptor's has an entry, perhaps empty, for each of the dialer's.
type offer struct {
	Ring    uint64 // its address
	Size    int
	Rails   []address
	Trouble string // why there are no more
}

func (o *offer) Fields(c *wire.Codec) {
	wire.Number(c, &o.Ring)
	wire.Number(c, &o.Size)
	c.String(&o.Trouble)
	wire.List(c, &o.Rails, func(c *wire.Codec, a *address) {
		gid := a.GID[:]
		c.Bytes(&gid)
		copy(a.GID[:], gid)
		c.String(&a.Name)
		c.Bool(&a.Ethernet)
		wire.Number(c, &a.Gbps)
		wire.Number(c, &a.LID)
		for _, number := range [...]*uint64{&a.MTU, &a.Pair, &a.PSN, &a.Key, &a.Reads} {
			wire.Number(c, number)
		}
		c.Require(a.Gbps > 0 || a.Name == "")
	})
}

// probeResult is the dialer's last word: which of its offer's rails carried a write.
type probeResult struct {
	Working []bool
	Trouble string
}

func (v *probeResult) Fields(c *wire.Codec) {
	wire.List(c, &v.Working, (*wire.Codec).Bool)
	c.String(&v.Trouble)
}

// setUp is a stream in the making.
type setUp struct {
	*Stream
	provider *Provider
	peer     int
	troubles []string // why some rails are left out
}

// begin maps rings of at most maxSize bytes, and returns the ports on which to open rails.
// If it cannot it returns no ports, and the negotiation goes on so that the peer learns why.
func (p *Provider) begin(peer, maxSize int, veto error) (*setUp, []Port) {
	s := &setUp{provider: p, peer: peer}
	ports, err := p.Ports()
	err = cmp.Or(veto, err)
	if err == nil {
		size := max(min(p.RingSize, maxSize), minRing)
		s.Stream, err = newStream(1 << (bits.Len(uint(size)) - 1))
	}
	if !s.fine(err) {
		s.Stream = &Stream{poller: -1}
		return s, nil
	}
	return s, ports
}

// fine reports whether err is nil, and otherwise records it among the troubles.
func (s *setUp) fine(err error) bool {
	if err != nil {
		s.troubles = append(s.troubles, err.Error())
	}
	return err == nil
}

// add opens a rail, and returns nil if it cannot.
func (s *setUp) add(ports []Port, index int) *rail {
	r := &rail{Port: ports[index]}
	operations := r.device.openOperations
	if wrap := s.provider.Wrap; wrap != nil {
		operations = func() (*Operations, error) { return wrap(s.peer, index, r.device.openOperations) }
	}
	err := r.open(operations, s.incoming, s.outgoing)
	if err == nil {
		err = s.Watch(r.descriptor())
	}
	if err != nil {
		s.fine(fmt.Errorf("%s: %w", r.Name, err))
		r.close()
		return nil
	}
	s.rails = append(s.rails, r)
	return r
}

func (s *setUp) offer(rails []address) *offer {
	o := &offer{Size: len(s.incoming), Rails: rails, Trouble: strings.Join(s.troubles, "; ")}
	if o.Size > 0 {
		o.Ring = uint64(addressOf(&s.incoming[0]))
	}
	return o
}

// adopt takes on the peer's ring. Both ends use the smaller of the two sizes.
func (s *setUp) adopt(theirs *offer) {
	if theirs.Trouble != "" {
		s.troubles = append(s.troubles, "at the peer, "+theirs.Trouble)
	}
	s.remote = theirs.Ring
	if theirs.Size >= minRing && theirs.Size < len(s.incoming) {
		s.incoming, s.outgoing = s.incoming[:theirs.Size], s.outgoing[:theirs.Size]
	}
}

// finish keeps the rails that work.
func (s *setUp) finish(working func(*rail) bool, err error) (transport.Stream, error) {
	s.rails = slices.DeleteFunc(s.rails, func(r *rail) bool {
		if err != nil || working(r) {
			return false
		}
		r.close()
		return true
	})
	if err == nil && len(s.rails) == 0 {
		reason := cmp.Or(strings.Join(s.troubles, "; "), "the two hosts have no ports of one kind")
		err = &transport.UnusableError{Kind: kind.RDMA, Reason: reason}
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	if s.troubles != nil {
		s.degraded = errors.New(strings.Join(s.troubles, "; "))
	}
	return s.Stream, nil
}

// Dial implements transport.Provider.
func (p *Provider) Dial(conn net.Conn, peer int, veto error) (transport.Stream, error) {
	s, ports := p.begin(peer, maxRing, veto)
	var own []address
	for i := range ports {
		if r := s.add(ports, i); r != nil {
			own = append(own, r.own)
		}
	}
	var theirs offer
	err := wire.Write(conn, s.offer(own))
	if err == nil {
		err = wire.Read(conn, &theirs)
	}
	if err == nil && len(theirs.Rails) != len(own) {
		err = wire.ErrMalformed
	}
	var v probeResult
	if err == nil {
		s.adopt(&theirs)
		v.Working = s.probe(theirs.Rails)
		v.Trouble = strings.Join(s.troubles, "; ")
		err = wire.Write(conn, &v)
	}
	rails := slices.Clone(s.rails)
	return s.finish(func(r *rail) bool { return v.Working[slices.Index(rails, r)] }, err)
}

// probe reports on which rails a write is acknowledged, which proves both directions.
func (s *setUp) probe(theirs []address) []bool {
	working := make([]bool, len(theirs))
	waiting := make(map[int]*rail)
	for i, r := range s.rails {
		if theirs[i].Name != "" && s.fine(r.connect(theirs[i])) {
			r.stage(s.outgoing[:probeSize], s.remote, creditMark)
			if s.fine(r.flush(true)) {
				waiting[i] = r
			}
		}
	}
	var waited time.Duration // a sum of sleeps, which leaves out this process's own pauses
	for pause := 50 * time.Microsecond; len(waiting) > 0; pause = min(2*pause, 20*time.Millisecond) {
		for i, r := range waiting {
			err := r.reap(s.arrive)
			if err == nil && r.completed == 0 && waited > s.provider.ProbeLimit {
				err = r.named(errors.New("a test write never completed"))
			}
			working[i] = s.fine(err) && r.completed > 0
			if working[i] || err != nil {
				delete(waiting, i)
			}
		}
		if len(waiting) > 0 {
			time.Sleep(pause)
			waited += pause
		}
	}
	return working
}

// Accept implements transport.Provider.
func (p *Provider) Accept(conn net.Conn, peer int, veto error) (transport.Stream, error) {
	var theirs offer
	if err := wire.Read(conn, &theirs); err != nil {
		return nil, err
	}
	s, ports := p.begin(peer, theirs.Size, veto)
	own := make([]address, len(theirs.Rails))
	slots := make(map[*rail]int)
	for slot, index := range pair(theirs.Rails, ports) {
		if index < 0 {
			continue
		}
		if r := s.add(ports, index); r != nil && s.fine(r.connect(theirs.Rails[slot])) {
			own[slot], slots[r] = r.own, slot
		}
	}
	var v probeResult
	err := wire.Write(conn, s.offer(own))
	s.adopt(&theirs)
	if err == nil {
		err = wire.Read(conn, &v)
	}
	if v.Trouble != "" {
		s.troubles = []string{"as the peer sees it, " + v.Trouble}
	}
	return s.finish(func(r *rail) bool {
		slot, offered := slots[r]
		return offered && slot < len(v.Working) && v.Working[slot]
	}, err)
}

// pair returns the index of a port, or -1, for each of the peer's.
// Those whose addresses are most alike, as on one subnet, go together.
func pair(theirs []address, ports []Port) []int {
	type candidate struct{ slot, index, likeness int }
	var candidates []candidate
	for slot, a := range theirs {
		for index, p := range ports {
			gid, likeness := p.GID.As16(), 0
			for likeness < len(gid)-1 && gid[likeness] == a.GID[likeness] && (p.Ethernet || likeness < 8) {
				likeness++
			}
			likeness *= 2
			if p.Name == a.Name { // hosts of one kind are most often cabled alike
				likeness++
			}
			if p.Ethernet == a.Ethernet && p.GID.Is4In6() == netip.AddrFrom16(a.GID).Is4In6() {
				candidates = append(candidates, candidate{slot, index, likeness})
			}
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(b.likeness, a.likeness) })
	chosen := slices.Repeat([]int{-1}, len(theirs))
	for _, c := range candidates {
		if chosen[c.slot] < 0 && !slices.Contains(chosen, c.index) {
			chosen[c.slot] = c.index
		}
	}
	return chosen
}
