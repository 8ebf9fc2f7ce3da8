package onesided

import (
	"crypto/sha256"
	"encoding/binary"
	"time"
)

// A named grant has an id that follows from its name, so a peer needs only the region's handle and the name.
// Any grant may have a lease, which ends it unless it is renewed in time.

// namedBit is set in the ids of named grants, and in no others.
const namedBit = 1 << 63

func idOfName(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return binary.LittleEndian.Uint64(sum[:]) | namedBit
}

// Named returns the handle of the region's grant that has a name.
func (h Handle) Named(name string) Handle {
	h.ref.grant = idOfName(name)
	return h
}

// GrantNamed is [Region.Grant] under a name that no live grant of the region has. It takes a lease unless that is 0.
func (r *Region) GrantNamed(name string, access Access, blocks []int, lease time.Duration) (*Grant, error) {
	g, err := r.newGrant(access, blocks)
	switch {
	case name == "" || len(name) > maxName:
		err = errNameLength
	case lease < 0:
		err = invalid("a lease of %v", lease)
	case err == nil:
		g.name = name
		g.lease.length = lease
		err = r.addGrant(g)
	}
	if err != nil {
		return nil, inCall(err, "grant blocks of %q as %q", r.ref.name, name)
	}
	return g, nil
}

// Named returns the grant that has a name, or nil if there is none or it has let go of its blocks.
func (r *Region) Named(name string) *Grant {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.grants[idOfName(name)]
}

// lease is guarded by its region's lock.
type lease struct {
	length time.Duration // 0 for none
	ends   time.Time
	timer  *time.Timer
}

// Renew has the grant expire after a time from now, unless it is renewed again.
func (g *Grant) Renew(lease time.Duration) error {
	r := g.region
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	switch {
	case lease <= 0:
		err = invalid("a lease of %v", lease)
	case g.ended:
		err = errGrantEnded
	default:
		g.lease.length = lease
		g.restartLease()
	}
	return inCall(err, "renew a grant of %q", r.ref.name)
}

// restartLease starts the grant's lease over, if it has one. The caller holds the region's lock.
func (g *Grant) restartLease() {
	l := &g.lease
	if l.length == 0 {
		return
	}
	l.stop()
	l.ends = time.Now().Add(l.length)
	l.timer = time.AfterFunc(l.length, g.expire)
}

func (l *lease) stop() {
	if l.timer != nil {
		l.timer.Stop()
	}
}

// expire revokes the grant and reports that, unless it has been renewed or revoked since its timer fired.
func (g *Grant) expire() {
	r := g.region
	r.mu.Lock()
	due := !g.ended && !time.Now().Before(g.lease.ends)
	if due {
		g.end()
	}
	r.mu.Unlock()
	if due {
		g.revoke(errorOfKind("the grant has expired", ErrRevoked))
		r.agent.events.add(Event{Kind: Expired, Region: r.ref.name, Grant: g.name})
	}
}
