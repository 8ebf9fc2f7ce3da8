package status

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
)

// This file has the serving side of two exchanges, whose messages are all JSON.
//
// To a client, a process sends the names of its communicators. The client says which it wants, and gets a survey of each.
// To make a survey, a member sends a question to every rank of its communicator, and each answers with its report.

// The most bytes in each message.
const (
	maxQuestion = 1 << 20
	maxReport   = 8 << 20
	maxSurvey   = 1 << 30
)

const (
	// ReportLimit is how long a rank has to answer before it is shown as silent.
	ReportLimit = 800 * time.Millisecond
	// surveyLimit bounds the life of a connection.
	surveyLimit = time.Minute

	// These bound the connections that a process has open for one client.
	communicatorsAtOnce = 4
	ranksAtOnce         = 128
)

// question names the communicators that a process has, or those that a client wants. It also asks a rank for its report.
type question struct {
	Communicators []string
	History       bool
}

func send(conn net.Conn, v any) error { return json.NewEncoder(conn).Encode(v) }

// receive reads one message. It may read past the message's end, but the other end sends nothing more until it has an
// answer.
func receive(from io.Reader, limit int64, v any) error {
	return json.NewDecoder(io.LimitReader(from, limit)).Decode(v)
}

// serveClient offers a client the communicators of some members, and surveys those that it wants.
func serveClient(conn net.Conn, members []*Member) {
	_ = conn.SetDeadline(time.Now().Add(surveyLimit))
	byName := make(map[string]*Member)
	var has, wants question
	for _, m := range members {
		if byName[m.Communicator] == nil {
			byName[m.Communicator] = m
			has.Communicators = append(has.Communicators, m.Communicator)
		}
	}
	if send(conn, has) != nil || receive(conn, maxQuestion, &wants) != nil {
		return
	}
	wanted := slices.DeleteFunc(has.Communicators, func(name string) bool { return !slices.Contains(wants.Communicators, name) })
	surveys := make([]Communicator, len(wanted))
	inParallel(len(wanted), communicatorsAtOnce, func(i int) { surveys[i] = byName[wanted[i]].Survey(wants.History) })
	_ = send(conn, surveys) // the client notices a failure
}

// inParallel calls do for 0 to count-1, on at most atOnce goroutines at a time, and waits for all the calls.
func inParallel(count, atOnce int, do func(int)) {
	var all sync.WaitGroup
	turns := make(chan struct{}, atOnce)
	for i := range count {
		turns <- struct{}{}
		all.Go(func() {
			do(i)
			<-turns
		})
	}
	all.Wait()
}

// Answer gives a rank's report to the member at the other end of a connection.
func Answer(conn net.Conn, report func(history bool) Rank) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(surveyLimit))
	var q question
	if receive(conn, maxQuestion, &q) == nil {
		_ = send(conn, report(q.History)) // the member notices a failure
	}
}

// Survey asks each rank for its report, over a connection that dial makes, and then diagnoses the reports.
// The caller has filled in c.Ranks with each rank's number, host and address.
func (c *Communicator) Survey(history bool, dial func(ctx context.Context, rank int) (net.Conn, error)) {
	ask := func(rank int) {
		r := &c.Ranks[rank]
		if r.State == Silent || r.State == Gone {
			return
		}
		report, err := askForReport(rank, history, dial)
		switch {
		case err == nil:
			report.Rank = rank
			report.Address = r.Address
			*r = report
		case socket.Refused(err):
			r.State = Gone
		default:
			r.State = Silent
			r.Detail = err.Error()
		}
	}
	began := time.Now()
	inParallel(len(c.Ranks), ranksAtOnce, ask)
	if time.Since(began) >= ReportLimit {
		// A slow rank has held up the survey, so the reports of the others are stale.
		inParallel(len(c.Ranks), ranksAtOnce, ask)
	}
	c.Diagnose()
}

func askForReport(rank int, history bool, dial func(context.Context, int) (net.Conn, error)) (report Rank, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), ReportLimit)
	defer cancel()
	conn, err := dial(ctx, rank)
	if err != nil {
		return report, err
	}
	defer conn.Close()
	err = socket.WithContext(ctx, conn, func() error {
		return cmp.Or(send(conn, question{History: history}), receive(conn, maxReport, &report))
	})
	return report, err
}
