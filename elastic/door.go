package elastic

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A newcomer proves the secret, gives its terms and waits. It hears tickets that admit no one while the member
// lives, and then its own. Once it has joined it says so, and hangs up.

var (
	doorRoute = wire.Route{Purpose: wire.Door}
	joined    = []byte{1}
)

// ticket is a member's word to a newcomer. If it has a Size, it holds the arguments of the newcomer's Join.
type ticket struct {
	ID                tutti.ID
	Size, Rank        int
	Group, Generation uint64
	Doors             []string // all members', if the newcomer has not had these yet
	Refusal           string
	JobIsOver         bool
}

// terms is what must be the same for a newcomer and its group.
type terms struct {
	Reproducible bool // it would fail a Grow for every newcomer in it
	Job          string
}

func (t *terms) Fields(c *wire.Codec) {
	c.Bool(&t.Reproducible)
	c.String(&t.Job)
}

func (t *ticket) Fields(c *wire.Codec) {
	id := t.ID[:]
	c.Bytes(&id)
	c.Require(copy(t.ID[:], id) == len(t.ID))
	wire.Number(c, &t.Size)
	wire.Number(c, &t.Rank)
	wire.Number(c, &t.Group)
	wire.Number(c, &t.Generation)
	wire.List(c, &t.Doors, (*wire.Codec).String)
	c.String(&t.Refusal)
	c.Bool(&t.JobIsOver)
}

// door is where newcomers wait for a member to admit them.
type door struct {
	port      *socket.Port
	addresses []string // best first
	values    *settings.Values

	mu       sync.Mutex
	guests   []*guest // in order of arrival
	isOpen   bool
	allDoors []string // of all members, at which a guest may try next

	serving sync.WaitGroup // counts the guests that are still to hear a last word
}

type guest struct {
	ticket chan ticket     // its last, which admits it or sends it away
	failed context.Context // ends if it hangs up without having joined
}

func newDoor(values *settings.Values) (*door, error) {
	own, err := socket.LocalAddresses(values.Interfaces)
	if err != nil {
		return nil, err
	}
	d := &door{values: values}
	host, _, _ := net.SplitHostPort(values.Door) // checked as a setting
	if values.Door != "" {
		d.port, err = socket.OpenAt("tcp", values.Door)
	} else if len(values.Interfaces) > 0 {
		d.port, err = socket.OpenOwn(own, socket.Range{})
	} else {
		d.port, err = socket.OpenOwn(nil, socket.Range{})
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

func (d *door) open(allDoors []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.isOpen, d.allDoors = true, allDoors
	d.port.Handle(doorRoute, d.values.Key(), d.receive)
	status.Open(d.port, d.values.Key())
}

// shut sends newcomers to other doors while this process is no member, or tells them that the job is over.
func (d *door) shut(jobIsOver bool) {
	d.mu.Lock()
	d.isOpen = false
	d.port.Unhandle(doorRoute)
	for _, g := range d.guests {
		g.ticket <- ticket{JobIsOver: jobIsOver}
	}
	d.guests = nil
	d.mu.Unlock()
	d.serving.Wait()
}

func (d *door) close(jobIsOver bool) {
	d.shut(jobIsOver)
	d.port.Close()
}

func (d *door) receive(conn net.Conn, _ wire.Hello) {
	defer conn.Close()
	if !d.fits(conn) {
		return
	}
	g := &guest{ticket: make(chan ticket, 1)}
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
	invited := d.serve(g, conn, hungUp)
	d.remove(g)
	d.serving.Done()
	if invited {
		_ = conn.SetReadDeadline(time.Now().Add((longestAdmission + 2) * d.values.Suspicion())) // by when its admission is over
		<-hungUp
	}
}

// serve writes to a guest until it has had its last ticket, and reports whether that one admits it.
func (d *door) serve(g *guest, conn net.Conn, hungUp <-chan struct{}) (invited bool) {
	beat := time.NewTicker(min(d.values.Suspicion()/8, 250*time.Millisecond))
	defer beat.Stop()
	var t ticket
	var told []string
	for isLast := false; ; {
		if doors := d.doorsOfAll(); !slices.Equal(doors, told) {
			t.Doors, told = doors, doors
		}
		_ = conn.SetWriteDeadline(time.Now().Add(d.values.Suspicion()))
		if wire.Write(conn, &t) != nil {
			return false
		}
		if isLast {
			return t.Size > 0
		}
		select {
		case t = <-g.ticket:
			isLast = true
		case <-beat.C:
			t = ticket{}
		case <-hungUp:
			return false
		}
	}
}

func (d *door) doorsOfAll() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.allDoors
}

func (d *door) fits(conn net.Conn) bool {
	var theirs terms
	_ = conn.SetDeadline(time.Now().Add(knockLimit(d.values)))
	if wire.Read(conn, &theirs) != nil {
		return false
	}
	var refusal string
	own := d.values
	switch {
	case theirs.Reproducible != own.Reproducible:
		refusal = fmt.Sprintf("TUTTI_REPRODUCIBLE is %v in the group and %v here", own.Reproducible, theirs.Reproducible)
	case theirs.Job != own.Job && theirs.Job != "" && own.Job != "":
		refusal = fmt.Sprintf("TUTTI_JOB is %q in the group and %q here", own.Job, theirs.Job)
	default:
		return conn.SetDeadline(time.Time{}) == nil
	}
	_ = wire.Write(conn, &ticket{Refusal: refusal})
	return false
}

func (d *door) add(g *guest) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isOpen {
		d.guests = append(d.guests, g)
		d.serving.Add(1)
	}
	return d.isOpen
}

func (d *door) remove(g *guest) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.guests = slices.DeleteFunc(d.guests, func(other *guest) bool { return other == g })
}

func (d *door) waiting() []*guest {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.guests)
}

// invite hands a guest its ticket, and calls giveUp if it is then lost.
func (d *door) invite(g *guest, t ticket, giveUp func()) {
	d.remove(g)
	g.ticket <- t
	context.AfterFunc(g.failed, giveUp)
}
