package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// client collects surveys from one or more processes. However many it asks, it has each communicator surveyed only once.
type client struct {
	history bool

	mu      sync.Mutex // guards the rest
	claimed []string   // the communicators that some process has been asked to survey
	found   []Communicator
}

// ask gets the surveys that a process can add. The context bounds only the wait for the process's first message.
func (cl *client) ask(greetingCtx context.Context, conn net.Conn) error {
	defer conn.Close()
	var has question
	if err := socket.WithContext(greetingCtx, conn, func() error { return receive(conn, maxQuestion, &has) }); err != nil {
		return err
	}
	cl.mu.Lock()
	wanted := slices.DeleteFunc(has.Communicators, func(name string) bool { return slices.Contains(cl.claimed, name) })
	cl.claimed = append(cl.claimed, wanted...)
	cl.mu.Unlock()

	_ = conn.SetDeadline(time.Now().Add(surveyLimit))
	var found []Communicator
	err := cmp.Or(send(conn, question{wanted, cl.history}), receive(conn, maxSurvey, &found))
	cl.mu.Lock()
	defer cl.mu.Unlock()
	cl.found = append(cl.found, found...)
	return err
}

// Ask surveys the communicators of the process at a host:port, and any other communicator in which one of their ranks is
// busy. If history is set, each report includes the rank's flight recorder.
func Ask(ctx context.Context, address string, secret wire.Secret, history bool) ([]Communicator, error) {
	cl := client{history: history}
	err := cl.dial(ctx, address, secret)
	for i := 0; i < len(cl.found); i++ {
		for _, r := range cl.found[i].Ranks {
			if r.Elsewhere != nil && !slices.Contains(cl.claimed, r.Elsewhere.Communicator) {
				_ = cl.dial(ctx, r.Address, secret) // if that fails, the rank's report still names the communicator
			}
		}
	}
	return cl.found, err
}

func (cl *client) dial(ctx context.Context, address string, secret wire.Secret) error {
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
	return cl.ask(ctx, conn)
}

// AskLocally is like Ask for this user's processes on this host, and needs no secret. It asks all of them, or only the
// one with the given process ID if that is positive.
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
	cl := client{history: history}
	errs := make([]error, len(names))
	inParallel(len(names), max(len(names), 1), func(i int) {
		conn, err := socket.DialUser(ctx, names[i])
		if err == nil {
			err = cl.ask(ctx, conn)
		}
		errs[i] = err
	})
	if cl.found == nil {
		return nil, cmp.Or(cmp.Or(errs...), errors.New("no rank of this user's runs there"))
	}
	slices.SortFunc(cl.found, func(a, b Communicator) int { return cmp.Or(len(b.Ranks)-len(a.Ranks), cmp.Compare(a.ID, b.ID)) })
	return cl.found, nil
}
