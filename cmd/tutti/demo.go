package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/spawn"
)

const (
	stepsBetween = 80 // two events
	demoLimit    = 2 * time.Minute
	// tolerance allows for sums in another order, which training then carries along.
	tolerance = 1e-9
)

// timelineEntry is a line of the timeline.
type timelineEntry struct {
	Seconds      float64 `json:"seconds"`
	Step         uint64  `json:"step"`
	Workers      int     `json:"workers"`
	Loss         float64 `json:"loss"`
	Event        string  `json:"event"`
	Milliseconds float64 `json:"milliseconds,omitempty"` // that the event took
}

// worker is a process that trains. It takes orders on its standard input, and writes updates to its standard output.
type worker struct {
	name   string
	cmd    *exec.Cmd
	orders io.Writer
}

// demo directs the workers. After an error its methods do nothing.
type demo struct {
	ctx         context.Context
	err         error
	environment []string
	workers     []*worker // the present ones, in the order of their start
	started     []*worker // all that there have been
	updates     chan update
	doors       []string

	began    time.Time
	now      timelineEntry
	timeline []timelineEntry
	asJSON   bool
}

func demoCommand() *cobra.Command {
	d := &demo{updates: make(chan update, 1024)}
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Train a small model while its workers die, join and leave",
		Long: `Train a small model on four processes. Rank 0 is killed, a replacement joins, two more
join and one leaves. It fails unless all end with identical weights, which equal
those of an undisturbed run within rounding.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return d.run(cmd.Context()) },
	}
	cmd.Flags().BoolVar(&d.asJSON, "json", false, "print JSON")
	return cmd
}

func (d *demo) run(ctx context.Context) error {
	// The kernel kills a worker when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	rendezvous, release, err := spawn.ReservePort()
	if err != nil {
		return err
	}
	defer release()
	ctx, cancel := context.WithTimeout(ctx, demoLimit)
	defer func() {
		cancel()
		for _, w := range d.started {
			_ = w.cmd.Wait() // how it ended is known from what it said
		}
	}()
	d.ctx = ctx
	d.began = time.Now()
	d.environment = append(os.Environ(), settings.Secret.Variable+"="+rand.Text(), settings.Interfaces.Variable+"=lo",
		settings.Advertised.Variable+"=", settings.Door.Variable+"=", settings.Rank.Variable+"=",
		settings.Size.Variable+"=4", settings.Rendezvous.Variable+"="+rendezvous)
	if !d.asJSON {
		fmt.Printf("%7s %5s %8s %7s\n", "time", "step", "workers", "loss")
	}
	d.perform()
	if d.err == nil && d.asJSON {
		return json.NewEncoder(os.Stdout).Encode(map[string]any{"timeline": d.timeline})
	}
	return d.err
}

// perform is the demo's script.
func (d *demo) perform() {
	for rank, name := range []string{"a", "b", "c", "d"} {
		d.start(name, fmt.Sprint(settings.Rank.Variable, "=", rank))
	}
	d.awaitChange()
	d.train(1)
	d.note("four workers train", 0)

	d.train(stepsBetween)
	killed := d.remove(0, func(w *worker) error { return w.cmd.Process.Kill() })
	whole, _ := d.awaitChange()
	d.note("rank 0 is killed; from SIGKILL until the rest are ready again:", whole.Sub(killed))

	d.join("a replacement joins and gets the weights; the others pause for", "e")
	d.join("two more join; the others pause for", "f", "g")

	d.train(stepsBetween)
	d.remove(1, func(w *worker) error { return w.tell(orderLeave) })
	_, pause := d.awaitChange()
	d.note("one leaves; the others pause for", pause)

	d.train(stepsBetween)
	d.finish()
}

func (w *worker) tell(order string) error {
	_, err := fmt.Fprintln(w.orders, order)
	return err
}

func (d *demo) start(name, setting string) {
	if d.err != nil {
		return
	}
	w := &worker{name: name, cmd: exec.CommandContext(d.ctx, "/proc/self/exe", workerName, name)}
	w.cmd.Args[0] = os.Args[0]
	w.cmd.Env = append(slices.Clip(d.environment), setting)
	w.cmd.Stderr = os.Stderr
	w.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	var said io.Reader
	w.orders, d.err = w.cmd.StdinPipe()
	if d.err == nil {
		said, d.err = w.cmd.StdoutPipe()
	}
	if d.err == nil {
		d.err = w.cmd.Start()
	}
	if d.err != nil {
		return
	}
	d.workers = append(d.workers, w)
	d.started = append(d.started, w)
	go func() {
		for lines, more := json.NewDecoder(said), true; more; {
			u := update{Worker: name} // with no time, if it has exited
			more = lines.Decode(&u) == nil
			select {
			case d.updates <- u:
			case <-d.ctx.Done():
				return
			}
		}
	}()
}

// remove ends a worker in the given way, and returns the time just before.
func (d *demo) remove(rank int, how func(*worker) error) time.Time {
	now := time.Now()
	if d.err == nil {
		d.err = how(d.workers[rank])
		d.workers = slices.Delete(d.workers, rank, rank+1)
	}
	return now
}

func (d *demo) join(event string, names ...string) {
	d.train(stepsBetween)
	for _, name := range names {
		d.start(name, settings.Join.Variable+"="+strings.Join(d.doors, ","))
	}
	_, pause := d.awaitChange(names...)
	d.note(event, pause)
}

// await returns the first wanted update from each present worker.
func (d *demo) await(wanted func(update) bool) (heard []update) {
	for d.err == nil && len(heard) < len(d.workers) {
		select {
		case <-d.ctx.Done():
			d.err = fmt.Errorf("the demo did not end within %v", demoLimit)
		case u := <-d.updates:
			present := slices.ContainsFunc(d.workers, func(w *worker) bool { return w.name == u.Worker })
			if u.Loss > 0 && u.Step > d.now.Step {
				d.now.Step, d.now.Loss = u.Step, u.Loss
			}
			switch {
			case !present || slices.ContainsFunc(heard, func(h update) bool { return h.Worker == u.Worker }):
			case u.At.IsZero():
				d.err = fmt.Errorf("worker %s failed", u.Worker)
			case wanted(u):
				heard = append(heard, u)
			}
		}
	}
	return heard
}

func (d *demo) train(steps uint64) {
	until := d.now.Step + steps
	d.await(func(u update) bool { return u.Step >= until })
}

// awaitChange returns when the last worker saw the group as it now is, and the longest pause among all but the newcomers.
func (d *demo) awaitChange(newcomers ...string) (at time.Time, pause time.Duration) {
	pauses := make(map[string]time.Duration) // newcomers may come in one by one
	changes := d.await(func(u update) bool {
		if u.Change != nil && !slices.Contains(newcomers, u.Worker) {
			pauses[u.Worker] += u.Change.Took
		}
		return u.Change != nil && len(u.Change.Members) == len(d.workers)
	})
	for _, u := range changes {
		pause = max(pause, pauses[u.Worker])
		if u.At.After(at) {
			at = u.At
		}
		d.doors = nil
		for _, member := range u.Change.Members {
			d.doors = append(d.doors, member.Door)
		}
	}
	return at, pause
}

// note adds an event to the timeline, and prints it unless JSON is wanted.
func (d *demo) note(event string, took time.Duration) {
	if d.err != nil {
		return
	}
	m := d.now
	m.Seconds = time.Since(d.began).Seconds()
	m.Workers = len(d.workers)
	m.Event = event
	m.Milliseconds = took.Seconds() * 1e3
	d.timeline = append(d.timeline, m)
	if took > 0 {
		event += fmt.Sprintf(" %.1f ms", m.Milliseconds)
	}
	if !d.asJSON {
		fmt.Printf("%5.2f s %5d %8d %7.4f  %s\n", m.Seconds, m.Step, m.Workers, m.Loss, event)
	}
}

func (d *demo) finish() {
	if d.err == nil {
		d.err = d.workers[0].tell(orderFinish)
	}
	results := d.await(func(u update) bool { return u.Weights != nil })
	if d.err != nil {
		return
	}
	var distance float64
	distance, d.err = compare(results)
	d.note(fmt.Sprintf("all have identical weights, within %.0e of an undisturbed run's", distance), 0)
}

// compare returns how far the workers' weights are from those that one process gets.
func compare(results []update) (distance float64, err error) {
	first, alone := results[0], newModel()
	for _, r := range results {
		if r.Step != first.Step || !slices.Equal(r.Weights, first.Weights) {
			return 0, errors.New("the workers ended with different weights")
		}
	}
	for step := range first.Step {
		alone.descend(new(alone.share(step, 0, 1)))
	}
	for i, w := range alone.Weights {
		distance = max(distance, math.Abs(w-first.Weights[i]))
	}
	if !(distance <= tolerance) {
		return 0, fmt.Errorf("the weights are %g away from an undisturbed run's", distance)
	}
	return distance, nil
}
