package elastic

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A newcomer proves the secret, gives its terms and waits. It hears empty tickets while the member
// lives, and then its own. Once it has joined it says so, and hangs up.

var (
	doorRoute = wire.Route{Purpose: wire.Door}
	joined    = []byte{1}
)

// ticket holds the arguments of a newcomer's Join.
type ticket struct {
	ID         tutti.ID
	Size, Rank int
	Refusal    string
}

// terms is what would fail a Grow for every newcomer in it.
type terms struct{ Reproducible bool }

func (t *terms) Fields(c *wire.Codec) { c.Bool(&t.Reproducible) }

func (t *ticket) Fields(c *wire.Codec) {
	id := t.ID[:]
	c.Bytes(&id)
	c.Require(copy(t.ID[:], id) == len(t.ID))
	wire.Number(c, &t.Size)
	wire.Number(c, &t.Rank)
	c.String(&t.Refusal)
}

// door is where newcomers wait for a member to admit them.
type door struct {
	port      *port.Port
	addresses []string // best first
	values    *settings.Values

	mu     sync.Mutex
	guests []*guest // in order of arrival
	isOpen bool
}

type guest struct {
	conn   net.Conn
	ticket chan ticket
	failed context.Context // ends if it hangs up without having joined
}

func newDoor(values *settings.Values) (*door, error) {
	own, err := port.LocalAddresses(values.Interfaces)
	if err != nil {
		return nil, err
	}
	d := &door{values: values}
	host, _, _ := net.SplitHostPort(values.Door) // checked as a setting
	if values.Door != "" {
		d.port, err = port.OpenAt("tcp", values.Door)
	} else if len(values.Interfaces) > 0 {
		d.port, err = port.OpenOwn(own, port.Range{})
	} else {
		d.port, err = port.OpenOwn(nil, port.Range{})
	}
	if err != nil {
		return nil, err
	}
	hosts := []string{host}
	if bound, _ := netip.ParseAddr(host); values.Advertised.IsValid() && (host == "" || bound.IsUnspecified()) {
		hosts[0] = values.Advertised.Addr().String()
	} else if host == "" || bound.IsUnspecified() {
		hosts = nil
		for _, address := range own {
			hosts = append(hosts, address.String())
		}
	}
	for _, host := range hosts {
		d.addresses = append(d.addresses, net.JoinHostPort(host, strconv.Itoa(int(d.port.Number()))))
	}
	return d, nil
}

func (d *door) open() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.isOpen = true
	d.port.Handle(doorRoute, d.values.Key(), d.receive)
	status.Open(d.port, d.values.Key())
}

// shut sends newcomers to other doors, while this process is no member.
func (d *door) shut() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.isOpen = false
	d.port.Unhandle(doorRoute)
	for _, g := range d.guests {
		_ = g.conn.Close()
	}
}

func (d *door) close() {
	d.shut()
	d.port.Close()
}

func (d *door) receive(conn net.Conn, _ wire.Hello) {
	defer conn.Close()
	if !d.fits(conn) {
		return
	}
	g := &guest{conn: conn, ticket: make(chan ticket, 1)}
	var fail context.CancelFunc
	g.failed, fail = context.WithCancel(context.Background())
	hungUp := make(chan struct{})
	go func() {
		defer close(hungUp)
		if _, err := io.ReadFull(conn, make([]byte, len(joined))); err != nil {
			fail()
		}
	}()
	if !d.add(g) {
		return
	}
	defer d.remove(g)
	beat := time.NewTicker(min(d.values.Silence/8, 250*time.Millisecond))
	defer beat.Stop()
	for t := (ticket{}); t.Size == 0; {
		select {
		case t = <-g.ticket:
		case <-beat.C:
		case <-hungUp:
			return
		}
		_ = conn.SetWriteDeadline(time.Now().Add(d.values.Silence))
		if wire.Write(conn, &t) != nil {
			return
		}
	}
	_ = conn.SetReadDeadline(time.Now().Add((longestAdmission + 2) * d.values.Silence)) // by when its admission is over
	<-hungUp
}

func (d *door) fits(conn net.Conn) bool {
	var theirs terms
	_ = conn.SetDeadline(time.Now().Add(d.values.Silence))
	if wire.Read(conn, &theirs) != nil {
		return false
	}
	if theirs.Reproducible != d.values.Reproducible {
		_ = wire.Write(conn, &ticket{Refusal: fmt.Sprintf("TUTTI_REPRODUCIBLE is %v in the group and %v here", d.values.Reproducible, theirs.Reproducible)})
		return false
	}
	return conn.SetDeadline(time.Time{}) == nil
}

func (d *door) add(g *guest) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isOpen {
		d.guests = append(d.guests, g)
	}
	return d.isOpen
}

func (d *door) remove(g *guest) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.guests = slices.DeleteFunc(d.guests, func(other *guest) bool { return other == g })
}

// waiting returns the first guests, up to most.
func (d *door) waiting(most int) []*guest {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.guests[:min(len(d.guests), max(most, 0))])
}

// invite hands a guest its ticket, and calls giveUp if it is then lost.
func (d *door) invite(g *guest, t ticket, giveUp func()) {
	d.remove(g)
	g.ticket <- t
	context.AfterFunc(g.failed, giveUp)
}

// knock reaches the first of some doors that answers.
func knock(ctx context.Context, doors []string, values *settings.Values) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, values.Silence)
	defer cancel()
	var addresses []netip.AddrPort
	var unresolved error
	for _, door := range doors {
		resolved, err := port.Resolve(ctx, door)
		addresses, unresolved = append(addresses, resolved...), errors.Join(unresolved, err)
	}
	if len(addresses) == 0 {
		return nil, unresolved
	}
	slices.SortFunc(addresses, netip.AddrPort.Compare)
	addresses = slices.Compact(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] }) // so that dead ones do not always come first
	return port.Dial(ctx, addresses, port.Target{Secret: values.Key(), Route: doorRoute})
}

func awaitTicket(conn net.Conn, values *settings.Values) (t ticket, err error) {
	for err = wire.Write(conn, &terms{values.Reproducible}); err == nil && t.Size == 0; {
		_ = conn.SetReadDeadline(time.Now().Add(max(values.Silence, time.Second)))
		if err = wire.Read(conn, &t); t.Refusal != "" {
			err = fmt.Errorf("%w: %s", tutti.ErrInvalidUsage, t.Refusal)
		}
	}
	return t, err
}
