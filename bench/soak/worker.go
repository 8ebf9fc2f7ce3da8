package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	"github.com/tutti-ccl/tutti/fault"
)

const reportInterval = 300 * time.Millisecond

// report is what a worker has done since its last.
type report struct {
	Size        int // of the smallest group
	Counts      map[string]int
	Error       string // the first of those that a storm would explain
	SlowestStep time.Duration
	Usage       usage

	from   *process
	exited bool
}

// history is the group's state. Its digest depends on the size of the group in every step.
type history struct {
	Steps, Digest uint64
	Finished      bool
}

func (h *history) MarshalBinary() ([]byte, error) { return json.Marshal(h) }
func (h *history) UnmarshalBinary(b []byte) error { return json.Unmarshal(b, h) }

type worker struct {
	state, next history
	report      report
	faults      fault.Set
	armed       []fault.Rule
	ordered     [orderFinish + 1]atomic.Bool
	cache       *cache
}

// must ends the worker, and so the soak. An error that went back to Step could be lost in a repair.
func must(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		log.Fatal(err)
	}
}

func work() {
	log.SetPrefix(fmt.Sprintf("process %d: ", os.Getpid()))
	w := &worker{report: report{Size: workers, Counts: make(map[string]int)}}
	go func() {
		for orders := bufio.NewReader(os.Stdin); ; {
			order, err := orders.ReadByte()
			must(err)
			w.ordered[order].Store(true)
		}
	}()
	w.cache = newCache(&w.faults)
	// Nothing has a deadline, which could hide a hang: the supervisor waits for every calm.
	ctx := context.Background()
	group, err := elastic.Open(ctx, elastic.Config{State: &w.state}, tutti.WithFaults(&w.faults))
	must(err)
	for reported := time.Now(); !w.state.Finished; {
		began := time.Now()
		must(group.Step(ctx, func(ctx context.Context, c *tutti.Comm) error {
			if w.state.Steps != group.Steps() {
				must(fmt.Errorf("wrong state: it has %d steps, and the group %d", w.state.Steps, group.Steps()))
			}
			return w.tolerate(w.step(ctx, c))
		}, func() error { w.state = w.next; return nil }))
		w.report.Counts["steps"]++
		w.report.SlowestStep = max(w.report.SlowestStep, time.Since(began))
		if time.Since(reported) > reportInterval || w.state.Finished {
			w.report.Usage = measure()
			reported = time.Now()
			must(json.NewEncoder(os.Stdout).Encode(w.report))
			w.report = report{Size: workers, Counts: make(map[string]int)}
		}
	}
	must(group.Close(), w.cache.agent.Close())
}

// tolerate notes an error that a storm would explain, and ends the worker at any other.
func (w *worker) tolerate(err error) error {
	if err == nil {
		return nil
	}
	_, byPeer := errors.AsType[*tutti.PeerError](err)
	if errors.Is(err, tutti.ErrMismatch) || !byPeer && !errors.Is(err, tutti.ErrEvicted) && !errors.Is(err, errTransfer) {
		must(fmt.Errorf("unexpected error in step %d: %w", w.state.Steps, err))
	}
	w.report.Counts["calls failed in storms"]++
	if w.report.Error == "" {
		w.report.Error = fmt.Sprintf("step %d: %v", w.state.Steps, err)
	}
	return err
}

// step is one try at a step. Every rank draws the same numbers from random, and so makes the same calls.
func (w *worker) step(ctx context.Context, c *tutti.Comm) error {
	defer w.disarm()
	w.report.Size = min(w.report.Size, c.Size())
	if w.ordered[orderReset].Swap(false) {
		w.arm(fault.Reset(fault.Shm).Times(1))
	}
	most := []uint64{w.state.Digest, ^w.state.Digest, 0, 0}
	if *survives {
		most[3] = uint64(c.Rank())
	}
	if w.ordered[orderFinish].Load() {
		most[2] = 1
	}
	if err := c.Do(ctx, tutti.AllReduce(most, most, tutti.Max)); err != nil {
		return err
	}
	if most[0] != ^most[1] {
		must(fmt.Errorf("wrong state: members differ after %d steps", w.state.Steps))
	}
	w.next = history{w.state.Steps + 1, w.state.Digest*31 + uint64(c.Size()), most[2] == 1}

	random := rand.New(rand.NewPCG(*seed, w.next.Steps))
	switch random.IntN(10) {
	case 0:
		return w.inChild(ctx, c, random, int(most[3]))
	case 1:
		return w.transfer(ctx, c, random)
	default:
		w.armSome(c, random)
		return w.operate(ctx, c, random)
	}
}

// inChild runs operations in a child with other settings. A Shrink keeps the rank survivor, which is never killed.
// Excluded ranks are evicted if the parent fails meanwhile, so a kill of all the others would rightly end the group.
func (w *worker) inChild(ctx context.Context, c *tutti.Comm, random *rand.Rand, survivor int) error {
	// Shrink works on a failed parent, so it would wait for ranks that have turned to Repair.
	if ok, err := c.Agree(ctx, true); !ok {
		return errors.Join(err, c.Err())
	}
	options := []tutti.Option{
		tutti.WithAlgorithm(pick(random, "auto", "direct", "tree", "slices", "grid", "chain")),
		tutti.WithChunkSize(pick(random, 0, 16<<10, 100<<10)),
		tutti.WithReproducible(random.IntN(4) == 0),
	}
	var child *tutti.Comm
	var err error
	order := random.Perm(c.Size())
	excludable := slices.DeleteFunc(slices.Clone(order), func(rank int) bool { return rank == survivor })
	if random.IntN(2) == 0 {
		w.report.Counts["Split"]++
		child, err = c.Split(ctx, order[c.Rank()]%3+tutti.NoColor, order[c.Rank()], options...)
	} else if exclude := excludable[:random.IntN(c.Size())]; !slices.Contains(exclude, c.Rank()) {
		w.report.Counts["Shrink"]++
		child, err = c.Shrink(ctx, exclude, options...)
	}
	if child != nil {
		err = errors.Join(w.operate(ctx, child, random), child.Close())
	}
	// The parent may outlive its child's failure, and the step then holds.
	ok := w.tolerate(err) == nil
	w.report.Counts["Agree"] += 2
	all, err := c.Agree(ctx, ok)
	if all && !ok {
		must(errors.New("wrong value: Agree is true, though this rank passed false"))
	}
	return err
}

// armSome sometimes gives one rank a fault that no caller should notice.
func (w *worker) armSome(c *tutti.Comm, random *rand.Rand) {
	rules := []fault.Rule{fault.Reset(fault.TCP).Nth(1 + random.IntN(10))}
	switch random.IntN(40) {
	case 0, 1, 2:
	case 3:
		rules = append(rules, fault.Refuse(fault.TCP).Times(2))
	case 4, 5:
		rules[0] = fault.Delay(pick(random, fault.TCP, fault.Shm), time.Millisecond).Probability(0.2, random.Uint64()).Times(20)
	case 6:
		transport := pick(random, fault.TCP, fault.Shm)
		rules[0] = fault.Stall(transport, time.Duration(1+random.IntN(50))*time.Millisecond).Nth(1 + random.IntN(10))
	default:
		return
	}
	if random.IntN(c.Size()) == c.Rank() {
		w.arm(rules...)
	}
}

func (w *worker) arm(rules ...fault.Rule) {
	must(w.faults.Arm(rules...))
	w.armed = append(w.armed, rules...)
}

func (w *worker) disarm() {
	for _, rule := range w.armed {
		w.report.Counts["injected faults"] += w.faults.Hits(rule)
	}
	w.faults.Disarm()
	w.armed = nil
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
