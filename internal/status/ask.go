package status

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A member names its communicators, the asker says which it wants, and the member then asks their ranks in turn. All is JSON.

// The most bytes in each message.
const (
	maxQuestion = 1 << 20
	maxReport   = 8 << 20
	maxSurvey   = 1 << 30
)

const (
	// ReportLimit is how long a rank has to answer before it is shown as silent.
	ReportLimit = 800 * time.Millisecond
	surveyLimit = time.Minute
	atOnce      = 128
)

type question struct {
	Communicators []string
	History       bool
}

func send(conn net.Conn, v any) error { return json.NewEncoder(conn).Encode(v) }

// receive may read past a message, but the other end sends no second before it has had an answer.
func receive(from io.Reader, limit int64, v any) error {
	return json.NewDecoder(io.LimitReader(from, limit)).Decode(v)
}

func answer(conn net.Conn, members []*Member) {
	_ = conn.SetDeadline(time.Now().Add(surveyLimit))
	byName := make(map[string]*Member)
	var has, wants question
	for _, m := range members {
		if byName[m.Communicator] == nil {
			byName[m.Communicator], has.Communicators = m, append(has.Communicators, m.Communicator)
		}
	}
	if send(conn, has) != nil || receive(conn, maxQuestion, &wants) != nil {
		return
	}
	wanted := slices.DeleteFunc(has.Communicators, func(name string) bool { return !slices.Contains(wants.Communicators, name) })
	surveys := make([]Communicator, len(wanted))
	each(len(wanted), 4, func(i int) { surveys[i] = byName[wanted[i]].Survey(wants.History) })
	_ = send(conn, surveys) // the asker will miss it
}

func each(count, together int, do func(int)) {
	var all sync.WaitGroup
	turns := make(chan struct{}, together)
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
	if q := new(question); receive(conn, maxQuestion, q) == nil {
		_ = send(conn, report(q.History)) // the member will miss it
	}
}

// Survey fills in each rank's report, and diagnoses them.
func (c *Communicator) Survey(history bool, dial func(ctx context.Context, rank int) (net.Conn, error)) {
	ask := func(i int) {
		if c.Ranks[i].State == Silent || c.Ranks[i].State == Gone {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), ReportLimit)
		defer cancel()
		var report Rank
		conn, err := dial(ctx, i)
		if err == nil {
			defer conn.Close()
			err = socket.WithContext(ctx, conn, func() error { return cmp.Or(send(conn, question{History: history}), receive(conn, maxReport, &report)) })
		}
		switch r := &c.Ranks[i]; {
		case err == nil:
			report.Rank, report.Address = i, r.Address
			*r = report
		case socket.Refused(err):
			r.State = Gone
		default:
			r.State, r.Detail = Silent, err.Error()
		}
	}
	began := time.Now()
	if each(len(c.Ranks), atOnce, ask); time.Since(began) >= ReportLimit { // what the others said is old by now
		each(len(c.Ranks), atOnce, ask)
	}
	c.Diagnose()
}

// inquiry is the asker's side. However many members it asks, it has each communicator surveyed once.
type inquiry struct {
	history bool
	mu      sync.Mutex
	claimed []string
	found   []Communicator
}

func (q *inquiry) ask(greeting context.Context, conn net.Conn) error {
	defer conn.Close()
	var has question
	if err := socket.WithContext(greeting, conn, func() error { return receive(conn, maxQuestion, &has) }); err != nil {
		return err
	}
	q.mu.Lock()
	wanted := slices.DeleteFunc(has.Communicators, func(name string) bool { return slices.Contains(q.claimed, name) })
	q.claimed = append(q.claimed, wanted...)
	q.mu.Unlock()

	_ = conn.SetDeadline(time.Now().Add(surveyLimit))
	var found []Communicator
	err := cmp.Or(send(conn, question{wanted, q.history}), receive(conn, maxSurvey, &found))
	q.mu.Lock()
	defer q.mu.Unlock()
	q.found = append(q.found, found...)
	return err
}

// Ask returns the communicators of the member at a host:port, and those in which their ranks are busy instead.
// Their ranks' histories come too, if those are wanted.
func Ask(ctx context.Context, address string, secret wire.Secret, history bool) ([]Communicator, error) {
	q := inquiry{history: history}
	err := q.dial(ctx, address, secret)
	for i := 0; i < len(q.found); i++ {
		for _, r := range q.found[i].Ranks {
			if r.Elsewhere != nil && !slices.Contains(q.claimed, r.Elsewhere.Communicator) {
				_ = q.dial(ctx, r.Address, secret) // the rank's line still says where it is
			}
		}
	}
	return q.found, err
}

func (q *inquiry) dial(ctx context.Context, address string, secret wire.Secret) error {
	ctx, cancel := context.WithTimeout(ctx, 2*ReportLimit)
	defer cancel()
	addresses, err := socket.Resolve(ctx, address)
	if err != nil {
		return err
	}
	conn, err := socket.Dial(ctx, addresses, socket.Target{Secret: secret, Route: Route})
	if err != nil {
		return err
	}
	return q.ask(ctx, conn)
}

// AskLocally is Ask for this user's members on this host: all of them, or those of one process.
func AskLocally(ctx context.Context, process int, history bool) ([]Communicator, error) {
	sockets, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	pattern := `\d+`
	if process > 0 {
		pattern = fmt.Sprint(process)
	}
	names := regexp.MustCompile(localPrefix+pattern+`-\w+`).FindAllString(string(sockets), -1)
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	ctx, cancel := context.WithTimeout(ctx, ReportLimit)
	defer cancel()
	q, errs := inquiry{history: history}, make([]error, len(names))
	each(len(names), max(len(names), 1), func(i int) {
		conn, err := socket.DialUser(ctx, names[i])
		if errs[i] = err; err == nil {
			errs[i] = q.ask(ctx, conn)
		}
	})
	if q.found == nil {
		return nil, cmp.Or(cmp.Or(errs...), errors.New("no rank of this user's runs there"))
	}
	slices.SortFunc(q.found, func(a, b Communicator) int { return cmp.Or(len(b.Ranks)-len(a.Ranks), cmp.Compare(a.ID, b.ID)) })
	return q.found, nil
}
