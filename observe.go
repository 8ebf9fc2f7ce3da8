package tutti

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

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// name is the same on all of a communicator's ranks.
func (n *node) name() string { return fmt.Sprintf("%08x", uint32(n.roster[0].Token)) }

// enrol lets the rank be seen by "tutti status", and counted in metrics.
func (n *node) enrol() {
	m := &status.Member{Communicator: n.name(), Port: n.listener.Port, Survey: n.survey}
	m.Pending = func() []status.Pending { return n.describe(n.pending(nil)) }
	m.Count = func(totals *recorder.Totals) {
		n.engine.Inspect(func(j *recorder.Recorder, _ []recorder.Entry) { totals.Add(&j.Totals) })
	}
	if n.values.Secret.IsSet() {
		m.Secret = n.values.Key()
	}
	n.unenrol = status.Register(m)
}

func (n *node) survey(history bool) status.Communicator {
	c := status.Communicator{ID: n.name()}
	for rank := range n.roster {
		c.Ranks = append(c.Ranks, status.Rank{Rank: rank, Host: n.roster[rank].Name, Address: n.roster[rank].Addresses[0].String()})
	}
	c.Survey(history, func(ctx context.Context, rank int) (net.Conn, error) {
		return n.dial(ctx, rank, wire.Report, 0, netip.AddrPort{})
	})
	return c
}

// answerSurvey is the handler of a member that asks for this rank's report.
func (n *node) answerSurvey(conn net.Conn, _ wire.Hello) {
	select {
	case <-n.running:
		status.Answer(conn, n.report)
	case <-n.life.Done():
		_ = conn.Close()
	}
}

// pending returns the operations in progress, and puts those that have ended in history unless that is nil.
func (n *node) pending(history *[]recorder.Entry) (entries []recorder.Entry) {
	n.engine.Inspect(func(j *recorder.Recorder, pending []recorder.Entry) {
		if entries = pending; history != nil {
			*history = j.Entries()
		}
	})
	if since := n.agreeingSince.Load(); since != 0 { // for which the engine only keeps a place
		entries = append(entries, recorder.Entry{Record: operation.Record{Call: operation.Call{Kind: operation.Agree}, Seq: n.ledger.Latest()}, Began: recorder.Timestamp(since)})
	}
	return entries
}

// regrouping is a call that waits for other ranks outside the engine.
type regrouping struct {
	call     string
	excluded []int
	began    time.Time
}

// regroup shows such a call until it is over.
func (n *node) regroup(call string, excluded []int) (over func()) {
	r := &regrouping{call, slices.Sorted(slices.Values(excluded)), time.Now()}
	n.regrouping.Store(r)
	return func() { n.regrouping.CompareAndSwap(r, nil) }
}

// mostShown bounds the pending operations in a report.
const mostShown = 64

func (n *node) describe(pending []recorder.Entry) (described []status.Pending) {
	for _, e := range pending[:min(len(pending), mostShown)] {
		p := status.Pending{Operation: e.String(), Collective: e.Seq}
		if e.Began != 0 {
			p.Seconds = time.Duration(recorder.Now() - e.Began).Seconds()
		}
		if e.Seq == 0 {
			p.Operation = strings.TrimSuffix(p.Operation, "#0") + "behind its GPU's stream"
		} else if e.Kind.PointToPoint() {
			p.Collective, p.Peer, p.Sends, p.Tag = 0, new(int(e.Peer)), e.Kind == operation.Send, e.Digest
		}
		if e.Peer == engine.AnySource {
			p.Operation, p.Peer = p.Operation+" from any rank", nil
		}
		described = append(described, p)
	}
	if r := n.regrouping.Load(); r != nil {
		described = append(described, status.Pending{Operation: r.call, Regroups: true, Excluded: r.excluded, Seconds: time.Since(r.began).Seconds()})
	}
	return described
}

func (n *node) report(withHistory bool) status.Rank {
	var history []recorder.Entry
	pending := n.pending(&history)
	r := status.Rank{
		Rank: n.rank, Host: n.roster[n.rank].Name, Process: os.Getpid(), State: status.Busy, Collectives: n.ledger.Latest(), Pending: n.describe(pending),
	}
	for _, l := range n.links.Infos() {
		r.Links = append(r.Links, status.Link{Peer: l.Peer, State: l.State.String(), Transport: l.Transport, Rails: l.Rails, Recoveries: l.Recoveries})
	}
	for _, s := range n.monitor.Suspects() {
		r.Suspects = append(r.Suspects, status.Suspect{Rank: s.Rank, Seconds: s.Silent.Seconds(), Limit: n.monitor.SilenceLimit().Seconds()})
	}
	if notice := n.engine.Failure(); notice != nil {
		r.State, r.Detail = status.Failed, n.viewpoint().explain(notice).Error()
	} else if r.Pending == nil {
		r.State, r.Elsewhere = status.Idle, status.Beside(n.name())
	}
	if withHistory {
		r.Trace(n.name(), slices.Concat(history, pending[:min(len(pending), mostShown)]))
	}
	return r
}

// leaveTrace writes this rank's part of the trace of a failure, if one is wanted. It comes
// before the caller hears of the failure, since a program may well exit on that.
func (n *node) leaveTrace() {
	if n.values.Traces == "" || n.engine.Failure() == nil {
		return
	}
	n.tracing.Do(func() {
		report, path := n.report(true), filepath.Join(n.values.Traces, "tutti-"+n.name()+".json")
		if err := report.AddTo(path); err != nil {
			n.values.Log.Warn("tutti: cannot write the trace of a failure", "rank", n.rank, "error", err)
		}
	})
}
