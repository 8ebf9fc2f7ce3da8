package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject"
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

type verdict struct {
	Working []bool
	Trouble string
}

func (v *verdict) Fields(c *wire.Codec) {
	wire.List(c, &v.Working, (*wire.Codec).Bool)
	c.String(&v.Trouble)
}

// Endpoint makes one rank's streams.
type Endpoint struct {
	Choice
	RingSize int // a wish, which is rounded down to a power of two
	// ProbeLimit bounds the test of a path. A queue pair whose own port is down may never give up.
	ProbeLimit time.Duration
	Excluded   bool // it offers no rail
	Faults     inject.Site
}

// Unusable is why two ranks have no stream, though the socket between them is fine.
type Unusable struct{ Reason string }

func (u *Unusable) Error() string { return "no RDMA path: " + u.Reason }

// setUp is a stream in the making.
type setUp struct {
	*Stream
	Endpoint
	peer     int
	troubles []string
}

func (e Endpoint) begin(peer, most int) (*setUp, []Port) {
	s := &setUp{Endpoint: e, peer: peer}
	ports, err := e.Ports()
	if e.Excluded {
		err = errors.New("the last ones carried nothing")
	}
	if err == nil {
		s.Stream, err = newStream(1 << (bits.Len(uint(max(min(e.RingSize, most), minRing))) - 1))
	}
	if !s.fine(err) {
		s.Stream, ports = &Stream{poller: -1}, nil
	}
	return s, ports
}

func (s *setUp) fine(err error) bool {
	if err != nil {
		s.troubles = append(s.troubles, err.Error())
	}
	return err == nil
}

// add opens a rail, and returns nil if it cannot.
func (s *setUp) add(ports []Port, index int) *rail {
	r := &rail{Port: ports[index], index: index}
	if s.Faults.Set != nil {
		site, peer := s.Faults, s.peer
		r.faults = func(kind string, rail int) inject.Strike { return site.OnRail(kind, peer, rail) }
	}
	err := inject.ErrInjected
	if r.faults == nil || r.faults(inject.Refuse, index).Kind == "" {
		err = r.open(s.incoming, s.outgoing)
	}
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

// meet takes on the peer's ring.
func (s *setUp) meet(theirs *offer) {
	if theirs.Trouble != "" {
		s.troubles = append(s.troubles, "at the peer, "+theirs.Trouble)
	}
	if s.remote = theirs.Ring; theirs.Size >= minRing && theirs.Size < len(s.incoming) {
		s.incoming, s.outgoing = s.incoming[:theirs.Size], s.outgoing[:theirs.Size]
	}
}

// finish keeps the rails that work.
func (s *setUp) finish(working func(*rail) bool, err error) (*Stream, error) {
	s.rails = slices.DeleteFunc(s.rails, func(r *rail) bool {
		if err != nil || working(r) {
			return false
		}
		r.close()
		return true
	})
	if err == nil && len(s.rails) == 0 {
		err = &Unusable{cmp.Or(strings.Join(s.troubles, "; "), "the two hosts have no ports of one kind")}
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	if s.troubles != nil {
		s.Lacks = errors.New(strings.Join(s.troubles, "; "))
	}
	return s.Stream, nil
}

// Dial makes a stream to a peer that calls Accept on the other end of conn. After an *Unusable, conn is still in step.
func (e Endpoint) Dial(conn io.ReadWriter, peer int) (*Stream, error) {
	s, ports := e.begin(peer, maxRing)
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
	var v verdict
	if err == nil {
		s.meet(&theirs)
		v.Working = s.probe(theirs.Rails)
		v.Trouble = strings.Join(s.troubles, "; ")
		err = wire.Write(conn, &v)
	}
	rails := slices.Clone(s.rails)
	return s.finish(func(r *rail) bool { return v.Working[slices.Index(rails, r)] }, err)
}

// probe reports on which rails a write is acknowledged, which proves both directions.
func (s *setUp) probe(theirs []address) []bool {
	working, waiting := make([]bool, len(theirs)), make(map[int]*rail)
	for i, r := range s.rails {
		if theirs[i].Name != "" && s.fine(r.connect(theirs[i])) {
			if r.stage(s.outgoing[:probeSize], s.remote, creditMark); s.fine(r.flush(true)) {
				waiting[i] = r
			}
		}
	}
	for waited, pause := time.Duration(0), 50*time.Microsecond; len(waiting) > 0; waited, pause = waited+pause, min(2*pause, 20*time.Millisecond) {
		for i, r := range waiting {
			err := r.reap(s.arrive)
			if err == nil && r.completed == 0 && waited > s.ProbeLimit {
				err = r.named(errors.New("a test write never completed"))
			}
			if working[i] = s.fine(err) && r.completed > 0; working[i] || err != nil {
				delete(waiting, i)
			}
		}
		if len(waiting) > 0 {
			time.Sleep(pause)
		}
	}
	return working
}

// Accept is the other side of Dial.
func (e Endpoint) Accept(conn io.ReadWriter, peer int) (*Stream, error) {
	var theirs offer
	if err := wire.Read(conn, &theirs); err != nil {
		return nil, err
	}
	s, ports := e.begin(peer, theirs.Size)
	own, slots := make([]address, len(theirs.Rails)), make(map[*rail]int)
	for slot, index := range pair(theirs.Rails, ports) {
		if index < 0 {
			continue
		}
		if r := s.add(ports, index); r != nil && s.fine(r.connect(theirs.Rails[slot])) {
			own[slot], slots[r] = r.own, slot
		}
	}
	var v verdict
	err := wire.Write(conn, s.offer(own))
	if s.meet(&theirs); err == nil {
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

// pair returns the index of a port, or -1, for each of the peer's. Those whose addresses are most alike, as on one subnet, go together.
func pair(theirs []address, ports []Port) []int {
	type candidate struct{ slot, index, likeness int }
	var candidates []candidate
	for slot, a := range theirs {
		for index, p := range ports {
			gid, likeness := p.GID.As16(), 0
			for likeness < len(gid)-1 && gid[likeness] == a.GID[likeness] && (p.Ethernet || likeness < 8) {
				likeness++
			}
			if likeness *= 2; p.Name == a.Name { // hosts of one kind are most often cabled alike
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

// Check opens a rail on each port, and returns what stands in the way of each, if anything.
func (e Endpoint) Check() (ports []Port, troubles []error, err error) {
	if ports, err = e.Ports(); err != nil {
		return nil, nil, err
	}
	s, err := newStream(maxRing)
	if err != nil {
		return nil, nil, err
	}
	defer s.Close()
	for _, p := range ports {
		r := &rail{Port: p}
		s.rails, troubles = append(s.rails, r), append(troubles, r.open(s.incoming, s.outgoing))
	}
	return ports, troubles, nil
}

// Usable returns nil if Check finds a port with nothing in its way.
func (e Endpoint) Usable() error {
	_, troubles, err := e.Check()
	if err != nil || slices.Contains(troubles, nil) {
		return err
	}
	return troubles[0]
}
