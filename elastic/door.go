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

	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// door is the address at which a member takes join requests, and the wait list of the newcomers that have sent one.
// Each newcomer is served by a goroutine of its own. The Group's goroutine opens and shuts the door, and assigns ranks.
type door struct {
	port      *socket.Port
	addresses []string // best first
	values    *settings.Values

	mu       sync.Mutex  // guards the three fields below
	waitList []*newcomer // in order of arrival
	isOpen   bool
	allDoors []string // of all members, for a newcomer to try if this one leaves

	serving sync.WaitGroup // counts the newcomers that have not been sent their final reply
}

// newcomer is a process on a door's wait list.
type newcomer struct {
	finalReply chan joinReply  // assigns it a rank, or sends it away
	failed     context.Context // ends if it hangs up without having joined
}

// newDoor listens at TUTTI_DOOR, or at a port that the kernel picks. The door takes no requests until open is called.
func newDoor(values *settings.Values) (*door, error) {
	own, err := socket.LocalAddresses(values.Interfaces)
	if err != nil {
		return nil, err
	}
	d := &door{values: values}
	switch {
	case values.Door != "":
		d.port, err = socket.OpenAt("tcp", values.Door)
	case len(values.Interfaces) > 0:
		d.port, err = socket.OpenOwn(own, socket.Range{})
	default:
		d.port, err = socket.OpenOwn(nil, socket.Range{})
	}
	if err != nil {
		return nil, err
	}
	for _, host := range doorHosts(values, own) {
		d.addresses = append(d.addresses, net.JoinHostPort(host, strconv.Itoa(int(d.port.Number()))))
	}
	return d, nil
}

// doorHosts returns the hosts at which newcomers can reach the door, given this host's addresses.
func doorHosts(values *settings.Values, own []netip.Addr) (hosts []string) {
	host, _, _ := net.SplitHostPort(values.Door) // checked as a setting
	bound, _ := netip.ParseAddr(host)            // it may be a name
	switch {
	case host != "" && !bound.IsUnspecified():
		return []string{host}
	case values.Advertised.IsValid():
		return []string{values.Advertised.Addr().String()}
	}
	for _, address := range own {
		hosts = append(hosts, address.String())
	}
	return hosts
}

// open starts to take join requests, or updates the list of all members' doors.
func (d *door) open(allDoors []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.isOpen = true
	d.allDoors = allDoors
	d.port.Handle(doorRoute, d.values.Key(), d.handleRequest)
	status.Open(d.port, d.values.Key())
}

// shut sends newcomers to other doors while this process is no member, or tells them that the job is over.
func (d *door) shut(jobIsOver bool) {
	d.mu.Lock()
	d.isOpen = false
	d.port.Unhandle(doorRoute)
	for _, n := range d.waitList {
		n.finalReply <- joinReply{JobIsOver: jobIsOver}
	}
	d.waitList = nil
	d.mu.Unlock()
	d.serving.Wait()
}

func (d *door) close(jobIsOver bool) {
	d.shut(jobIsOver)
	d.port.Close()
}

// handleRequest serves one newcomer's connection, from its join request until it has joined or gone.
func (d *door) handleRequest(conn net.Conn, _ wire.Hello) {
	defer conn.Close()
	if !d.checkRequest(conn) {
		return
	}
	n := &newcomer{finalReply: make(chan joinReply, 1)}
	var fail context.CancelFunc
	n.failed, fail = context.WithCancel(context.Background())
	hungUp := make(chan struct{})
	go func() {
		defer close(hungUp)
		if _, err := io.ReadFull(conn, make([]byte, len(joinedAck))); err != nil {
			fail()
		}
	}()
	if !d.add(n) {
		return
	}
	assigned := d.serve(n, conn, hungUp)
	d.remove(n)
	d.serving.Done()
	if assigned {
		// The connection stays open until the admission is over, so that the newcomer's death cuts the Grow short.
		_ = conn.SetReadDeadline(time.Now().Add((maxAdmission + 2) * d.values.Suspicion()))
		<-hungUp
	}
}

// serve sends a newcomer heartbeats until its final reply is due, sends that, and reports whether it assigned a rank.
func (d *door) serve(n *newcomer, conn net.Conn, hungUp <-chan struct{}) (assigned bool) {
	heartbeat := time.NewTicker(min(d.values.Suspicion()/8, 250*time.Millisecond))
	defer heartbeat.Stop()
	var reply joinReply
	var sentDoors []string
	for isLast := false; ; {
		if doors := d.doorsOfAll(); !slices.Equal(doors, sentDoors) {
			reply.Doors = doors
			sentDoors = doors
		}
		_ = conn.SetWriteDeadline(time.Now().Add(d.values.Suspicion()))
		if wire.Write(conn, &reply) != nil {
			return false
		}
		if isLast {
			return reply.Size > 0
		}
		select {
		case reply = <-n.finalReply:
			isLast = true
		case <-heartbeat.C:
			reply = joinReply{}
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

// checkRequest reads a join request, and reports whether it can be granted. If not, it sends the reason.
func (d *door) checkRequest(conn net.Conn) bool {
	var theirs joinRequest
	_ = conn.SetDeadline(time.Now().Add(doorTimeout(d.values)))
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
	_ = wire.Write(conn, &joinReply{Refusal: refusal})
	return false
}

// add puts a newcomer on the wait list, and reports false if the door is shut.
func (d *door) add(n *newcomer) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isOpen {
		d.waitList = append(d.waitList, n)
		d.serving.Add(1)
	}
	return d.isOpen
}

func (d *door) remove(n *newcomer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waitList = slices.DeleteFunc(d.waitList, func(other *newcomer) bool { return other == n })
}

func (d *door) waiting() []*newcomer {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.waitList)
}

// assign sends a newcomer its rank assignment. It has giveUp called if the newcomer then hangs up without having joined.
func (d *door) assign(n *newcomer, reply joinReply, giveUp func()) {
	d.remove(n)
	n.finalReply <- reply
	context.AfterFunc(n.failed, giveUp)
}
