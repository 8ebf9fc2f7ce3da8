package communicator

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// name identifies the communicator in logs and reports. It is the same on all ranks.
func (c *Communicator) name() string { return fmt.Sprintf("%08x", uint32(c.peers[0].Token)) }

// registerStatus lets the rank be seen by "tutti status", and counted in metrics.
func (c *Communicator) registerStatus() {
	m := &status.Member{Communicator: c.name(), Port: c.listener.Port, Survey: c.survey, Latecomers: c.Latecomers}
	m.Pending = func() []status.Pending { return c.describe(c.pending(nil)) }
	m.Count = func(totals *recorder.Totals) {
		c.engine.Inspect(func(j *recorder.Recorder, _ []recorder.Entry) { totals.Add(&j.Totals) })
	}
	if c.settings.Secret.IsSet() {
		m.Secret = c.settings.Key()
	}
	c.unregister = status.Register(m)
}

// unregisterStatus undoes registerStatus, if the creation got that far.
func (c *Communicator) unregisterStatus() {
	if c.unregister != nil {
		c.unregister()
	}
}

// survey asks every rank for its report.
func (c *Communicator) survey(history bool) status.Communicator {
	survey := status.Communicator{ID: c.name()}
	for rank := range c.peers {
		peer := &c.peers[rank]
		survey.Ranks = append(survey.Ranks, status.Rank{Rank: rank, Host: peer.Name, Address: peer.Addresses[0].String()})
	}
	survey.Survey(history, func(ctx context.Context, rank int) (net.Conn, error) {
		return c.dial(ctx, rank, wire.Report, 0, netip.AddrPort{})
	})
	return survey
}

// answerSurvey is the handler of a member that asks for this rank's report.
func (c *Communicator) answerSurvey(conn net.Conn, _ wire.Hello) {
	select {
	case <-c.engineReady:
		status.Answer(conn, c.Report)
	case <-c.lifetime.Done():
		_ = conn.Close()
	}
}

// pending returns the operations in progress, and puts those that have ended in history unless that is nil.
func (c *Communicator) pending(history *[]recorder.Entry) (entries []recorder.Entry) {
	c.engine.Inspect(func(j *recorder.Recorder, pending []recorder.Entry) {
		entries = pending
		if history != nil {
			*history = j.Entries()
		}
	})
	if since := c.agreeingSince.Load(); since != 0 { // an Agree waits in the monitor, and the engine does not count it as pending
		record := operation.Record{Call: operation.Call{Kind: operation.Agree}, Seq: c.history.Latest()}
		entries = append(entries, recorder.Entry{Record: record, Began: recorder.Timestamp(since)})
	}
	return entries
}

// regrouping is a Grow, Shrink or Repair, which waits for other ranks outside the engine.
type regrouping struct {
	call     string
	excluded []int
	began    time.Time
}

// showRegrouping has status reports show such a call until it is over.
func (c *Communicator) showRegrouping(call string, excluded []int) (over func()) {
	r := &regrouping{call, slices.Sorted(slices.Values(excluded)), time.Now()}
	c.regrouping.Store(r)
	return func() { c.regrouping.CompareAndSwap(r, nil) }
}

// maxPendingShown bounds the pending operations in a report.
const maxPendingShown = 64

// describe returns what this rank is waiting in: some pending operations, and any Grow, Shrink or Repair.
func (c *Communicator) describe(pending []recorder.Entry) (described []status.Pending) {
	for _, e := range pending[:min(len(pending), maxPendingShown)] {
		p := status.Pending{Operation: e.String(), Collective: e.Seq}
		if e.Began != 0 {
			p.Seconds = time.Duration(recorder.Now() - e.Began).Seconds()
		}
		if e.Seq == 0 {
			p.Operation = strings.TrimSuffix(p.Operation, "#0") + "behind its GPU's stream"
		} else if e.Kind.PointToPoint() {
			p.Collective = 0
			p.Peer = new(int(e.Peer))
			p.Sends = e.Kind == operation.Send
			p.Tag = e.Digest
		}
		if e.Peer == operation.AnySource {
			p.Operation += " from any rank"
			p.Peer = nil
		}
		described = append(described, p)
	}
	if r := c.regrouping.Load(); r != nil {
		seconds := time.Since(r.began).Seconds()
		described = append(described, status.Pending{Operation: r.call, Regroups: true, Excluded: r.excluded, Seconds: seconds})
	}
	return described
}

// Report returns what this rank tells "tutti status". withHistory adds a trace of its last operations.
func (c *Communicator) Report(withHistory bool) status.Rank {
	var history []recorder.Entry
	pending := c.pending(&history)
	r := status.Rank{
		Rank: c.rank, Host: c.peers[c.rank].Name, Process: os.Getpid(), State: status.Busy,
		Collectives: c.history.Latest(), Pending: c.describe(pending),
	}
	for _, l := range c.links.Infos() {
		r.Links = append(r.Links, status.Link{
			Peer: l.Peer, State: l.State.String(), Transport: l.Transport, Rails: l.Rails, Recoveries: l.Recoveries,
		})
	}
	for _, s := range c.monitor.Suspects() {
		limit := c.monitor.SilenceLimit()
		r.Suspects = append(r.Suspects, status.Suspect{Rank: s.Rank, Seconds: s.Silent.Seconds(), Limit: limit.Seconds()})
	}
	if notice := c.engine.Failure(); notice != nil {
		r.State, r.Detail = status.Failed, c.errorContext("").explain(notice).Error()
	} else if r.Pending == nil {
		r.State, r.Elsewhere = status.Idle, status.BusyElsewhere(c.name())
	}
	if withHistory {
		r.Trace(c.name(), slices.Concat(history, pending[:min(len(pending), maxPendingShown)]))
	}
	return r
}

// writeTrace writes this rank's part of the trace of a failure, if one is wanted. It comes
// before the caller hears of the failure, since a program may well exit on that.
func (c *Communicator) writeTrace() {
	if c.settings.Traces == "" || c.engine.Failure() == nil {
		return
	}
	c.traceOnce.Do(func() {
		report := c.Report(true)
		path := filepath.Join(c.settings.Traces, "tutti-"+c.name()+".json")
		if err := report.AddTo(path); err != nil {
			c.settings.Log.Warn("tutti: cannot write the trace of a failure", "rank", c.rank, "error", err)
		}
	})
}

// The methods below let tests wait for a state that the API does not show.

// Address returns where this rank listens.
func (c *Communicator) Address() netip.AddrPort { return c.listener.Addresses[0] }

// Gathered returns how many ranks wait at this one to make a child.
func (c *Communicator) Gathered() int { return c.childRendezvous.Gathered() }

// Voters returns how many ranks this one knows to be in Agree.
func (c *Communicator) Voters() int { return c.size - len(c.monitor.Absent(member.Agreement)) }
