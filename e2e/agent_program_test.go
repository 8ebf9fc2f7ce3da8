package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// This file is the program of a transfer agent, which follows orders from standard input, and the test's end of it.

// agentVariable has the address at which to listen.
const agentVariable = "TEST_IS_AN_AGENT"

func init() {
	address := os.Getenv(agentVariable)
	if address != "" {
		serveAsAgent(address)
		os.Exit(0)
	}
}

type agentOrder struct {
	Do     string
	Theirs transfer.Handle
}

type agentReport struct {
	Err      string
	Stale    bool
	At       time.Time
	Own      transfer.Handle
	Peers    []string
	Links    int // that have ever been made
	Warnings []string
}

type agentProgram struct {
	*transfer.Agent
	shared, private *transfer.Region
	memory          []byte // of private
	traffic         chan error
	stop            chan struct{}

	mu       sync.Mutex
	warnings []string
}

const agentBytes = 256 << 10

func serveAsAgent(address string) {
	p := new(agentProgram)
	slog.SetDefault(slog.New(slog.NewTextHandler(p, &slog.HandlerOptions{Level: slog.LevelWarn})))
	reports := json.NewEncoder(os.Stdout)
	_ = reports.Encode(p.report(p.listen(address))) // the test would miss it
	for orders := json.NewDecoder(os.Stdin); ; {
		var o agentOrder
		if orders.Decode(&o) != nil {
			return
		}
		_ = reports.Encode(p.report(p.follow(o)))
	}
}

// Write takes a line of the log.
func (p *agentProgram) Write(line []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.warnings = append(p.warnings, string(line))
	return len(line), nil
}

func (p *agentProgram) listen(address string) (err error) {
	p.Agent, err = transfer.Listen(address, tutti.WithSecret("for tests"))
	if err != nil {
		return err
	}
	p.memory = make([]byte, agentBytes)
	p.private, err = p.Register("private", tutti.BufferOf(p.memory), transfer.Private)
	if err != nil {
		return err
	}
	// The longest name makes the longest handle.
	p.shared, err = p.Register(strings.Repeat("n", 255), tutti.BufferOf(make([]byte, agentBytes)), transfer.Writable)
	return err
}

func (p *agentProgram) report(err error) agentReport {
	r := agentReport{At: time.Now(), Stale: errors.Is(err, transfer.ErrStale)}
	if err != nil {
		r.Err = err.Error()
	}
	if p.shared != nil {
		r.Own, r.Links = p.shared.Handle(), p.Stats().Link.Successes
		for _, peer := range p.Peers() {
			r.Peers = append(r.Peers, peer.Address)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	r.Warnings = slices.Clone(p.warnings)
	return r
}

func (p *agentProgram) follow(o agentOrder) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	switch o.Do {
	case "link":
		return p.Link(ctx, o.Theirs.Peer())[0]
	case "exchange":
		return p.exchange(o.Theirs, 1)
	case "start traffic":
		p.traffic, p.stop = make(chan error), make(chan struct{})
		go func() { p.traffic <- p.keepExchanging(o.Theirs) }()
		return nil
	case "stop traffic":
		close(p.stop)
		return <-p.traffic
	case "await the unlink":
		for {
			e, err := p.NextEvent(ctx)
			if err != nil || e.Kind == transfer.Unlinked {
				return errors.Join(err, e.Err)
			}
		}
	}
	return fmt.Errorf("no such order: %q", o.Do)
}

// exchange pushes a value to a peer, and checks that it pulls the same back. Like a server, it links for each request.
func (p *agentProgram) exchange(theirs transfer.Handle, value byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	all, sent := transfer.Range{Size: agentBytes}, bytes.Repeat([]byte{value}, agentBytes)
	copy(p.memory, sent)
	err := errors.Join(p.Link(ctx, theirs.Peer())[0], p.Do(ctx, transfer.Push(theirs, p.private, all)))
	clear(p.memory)
	err = errors.Join(err, p.Do(ctx, transfer.Pull(p.private, theirs, all)))
	if err == nil && !bytes.Equal(p.memory, sent) {
		return errors.New("wrong bytes")
	}
	return err
}

func (p *agentProgram) keepExchanging(theirs transfer.Handle) error {
	for value := byte(1); ; value++ {
		err := p.exchange(theirs, value)
		if err != nil {
			return err
		}
		select {
		case <-p.stop:
			return nil
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// agentProcess is this test program, started as an agent.
type agentProcess struct {
	t       *testing.T
	cmd     *exec.Cmd
	orders  *json.Encoder
	reports *json.Decoder
	handle  transfer.Handle
}

func (h host) startAgent(address string, environment ...string) *agentProcess {
	t := h.t
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	a := &agentProcess{t: t, cmd: exec.CommandContext(t.Context(), "nsenter", append(h.enter()[1:], self)...)}
	a.cmd.Env = slices.Concat(os.Environ(), []string{agentVariable + "=" + address}, environment)
	a.cmd.Stderr = os.Stderr
	stdin, inErr := a.cmd.StdinPipe()
	stdout, outErr := a.cmd.StdoutPipe()
	must(t, errors.Join(inErr, outErr, a.cmd.Start()))
	t.Cleanup(a.kill)
	a.orders, a.reports = json.NewEncoder(stdin), json.NewDecoder(stdout)
	a.handle = a.succeed(a.hear()).Own
	return a
}

func (a *agentProcess) kill() {
	_ = a.cmd.Process.Kill()
	_ = a.cmd.Wait()
}

func (a *agentProcess) hear() (r agentReport) {
	a.t.Helper()
	must(a.t, a.reports.Decode(&r))
	return r
}

func (a *agentProcess) succeed(r agentReport) agentReport {
	a.t.Helper()
	if r.Err != "" {
		a.t.Fatal(r.Err)
	}
	return r
}

// try gives an order that concerns a peer, and returns the report.
func (a *agentProcess) try(what string, peer *agentProcess) agentReport {
	a.t.Helper()
	must(a.t, a.orders.Encode(agentOrder{what, peer.handle}))
	return a.hear()
}

func (a *agentProcess) do(what string, peer *agentProcess) agentReport {
	a.t.Helper()
	return a.succeed(a.try(what, peer))
}
