package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/spawn"
)

// job is the workers, and what they have reported.
type job struct {
	environment []string
	doors       []string
	workers     [workers]*process
	reports     chan report
	began       time.Time
	strict      bool // no call may fail
	counts      map[string]int
	slowestStep time.Duration
	samples     []sample
}

type process struct {
	*exec.Cmd
	slot     int
	orders   io.Writer
	steady   int  // reports in a row of a whole group and no error
	released bool // it may exit
}

// An order is one byte on a worker's standard input.
const (
	orderReset = iota
	orderFinish
)

func (p *process) order(order byte) { _, _ = p.orders.Write([]byte{order}) } // an exit is reported anyway

func (j *job) signal(slot int, s syscall.Signal) { _ = j.workers[slot].Process.Signal(s) }

func (j *job) start() error {
	var addresses []string
	for range 1 + workers {
		address, _, err := spawn.ReservePort()
		if err != nil {
			return err
		}
		addresses = append(addresses, address)
	}
	j.doors = addresses[1:]
	j.environment = append(slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "TUTTI_") }),
		"TUTTI_IFACE=lo", "TUTTI_LOG=off", "TUTTI_SECRET="+rand.Text(), "TUTTI_JOIN="+strings.Join(j.doors[:survivors], ","),
		fmt.Sprint("TUTTI_TLS=", *useTLS), fmt.Sprint("TUTTI_SILENCE_LIMIT=", silenceLimit))
	for slot := range workers {
		err := j.spawn(slot, fmt.Sprint("TUTTI_RANK=", slot), fmt.Sprint("TUTTI_SIZE=", workers),
			"TUTTI_RENDEZVOUS="+addresses[0], "TUTTI_DOOR="+j.doors[slot])
		if err != nil {
			return err
		}
	}
	return nil
}

func (j *job) replace(slot int) error {
	j.workers[slot].released = true
	j.signal(slot, syscall.SIGKILL)
	return j.spawn(slot)
}

func (j *job) spawn(slot int, environment ...string) error {
	p := &process{Cmd: exec.Command("/proc/self/exe", "-worker", fmt.Sprint("-seed=", *seed), fmt.Sprint("-survivor=", slot < survivors)), slot: slot}
	p.Env = slices.Concat(j.environment, environment, []string{fmt.Sprint("TUTTI_HOST_ID=host", slot%hosts)})
	p.Stderr = os.Stderr
	p.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := p.StdoutPipe()
	if err == nil {
		p.orders, err = p.StdinPipe()
	}
	if err == nil {
		err = p.Start()
	}
	if err != nil {
		return err
	}
	j.workers[slot] = p
	go func() {
		for decoder := json.NewDecoder(output); ; {
			r := report{from: p}
			if decoder.Decode(&r) != nil {
				break
			}
			j.reports <- r
		}
		_ = p.Wait() // ProcessState has the outcome
		j.reports <- report{from: p, exited: true}
	}()
	return nil
}

var errTimeUp = errors.New("time is up")

// until takes reports until done returns true. It returns errTimeUp if that takes longer than limit.
func (j *job) until(limit time.Duration, done func() bool) error {
	for timeUp := time.After(limit); !done(); {
		select {
		case <-timeUp:
			return errTimeUp
		case r := <-j.reports:
			if err := j.take(r); err != nil {
				return fmt.Errorf("worker %d, process %d: %w", r.from.slot, r.from.Process.Pid, err)
			}
		}
	}
	return nil
}

// listen takes reports for some time.
func (j *job) listen(d time.Duration) error {
	if err := j.until(d, func() bool { return false }); !errors.Is(err, errTimeUp) {
		return err
	}
	return nil
}

// await takes reports until done holds for every worker. If the job hangs instead, it has every worker print its stacks.
func (j *job) await(what string, done func(*process) bool) error {
	err := j.until(hangLimit, func() bool { return !slices.ContainsFunc(j.workers[:], func(p *process) bool { return !done(p) }) })
	if !errors.Is(err, errTimeUp) {
		return err
	}
	for slot := range workers {
		j.signal(slot, syscall.SIGQUIT)
		time.Sleep(100 * time.Millisecond) // so that they do not mingle
	}
	return fmt.Errorf("hang: the workers did not %s within %v", what, hangLimit)
}

// heal waits for every worker to make steps in a whole group. A first report may be from before the last disruption.
func (j *job) heal() error {
	for _, p := range j.workers {
		p.steady = 0
	}
	return j.await("make steps together", func(p *process) bool { return p.steady >= 3 })
}

func (j *job) finish() error {
	j.strict = true
	j.workers[0].order(orderFinish)
	for _, p := range j.workers {
		p.released = true
	}
	return j.await("exit", func(p *process) bool { return p.orders == nil })
}

// take accounts for one report, and fails if it shows something that must not happen.
func (j *job) take(r report) error {
	p := r.from
	if r.exited {
		killed := p.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL
		p.orders = nil
		if !p.released || !killed && !p.ProcessState.Success() {
			return fmt.Errorf("it ended with %v", p.ProcessState)
		}
		return nil
	}
	for name, count := range r.Counts {
		j.counts[name] += count
	}
	j.slowestStep = max(j.slowestStep, r.SlowestStep)
	p.steady++
	if r.Size < workers || r.Error != "" {
		p.steady = 0
		if j.strict {
			return fmt.Errorf("in a calm it has a group of %d, and the error %q", r.Size, r.Error)
		}
	}
	if j.strict && p.slot < survivors {
		j.samples[len(j.samples)-1].add(p.slot, r.Usage)
	}
	return nil
}
