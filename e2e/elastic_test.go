package e2e

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
)

// tally is a state that shows any step that was lost, repeated or summed wrongly.
type tally struct{ Steps, Hash uint64 }

func (s *tally) MarshalBinary() ([]byte, error) { return binary.Append(nil, binary.LittleEndian, s) }

func (s *tally) UnmarshalBinary(data []byte) error {
	_, err := binary.Decode(data, binary.LittleEndian, s)
	return err
}

func (s *tally) apply(sum uint64) { s.Steps, s.Hash = s.Steps+1, s.Hash*1_000_003+sum }

const samples = 32

// share sums one rank's samples of a step.
func share(step uint64, rank, ranks int) (sum uint64) {
	for sample := rank; sample < samples; sample += ranks {
		sum += (step + 1) * (uint64(sample) + 7) * uint64(sample)
	}
	return sum
}

// status is what a member of an elastic group tells the test after a step.
type status struct {
	tally
	Door    string
	Members []string

	Descriptors, Goroutines, Memory int
}

// stepForever is the program of a member. Each order makes it report after its next step.
func stepForever() {
	var state tally
	var members []string
	var asked sync.Map
	reports, ctx := json.NewEncoder(os.Stdout), context.Background()
	group, err := elastic.Open(ctx, elastic.Config{State: &state, Name: fmt.Sprint(os.Getpid()), OnChange: func(c elastic.Change) {
		members = members[:0]
		for _, m := range c.Members {
			members = append(members, m.Name)
		}
	}})
	go func() {
		for orders := json.NewDecoder(os.Stdin); ; {
			var o order
			if orders.Decode(&o) != nil {
				os.Exit(0)
			}
			asked.Store(o.Do, true)
		}
	}()
	sum := []uint64{0}
	for err == nil {
		err = group.Step(ctx, func(ctx context.Context, c *tutti.Comm) error {
			sum[0] = share(group.Steps(), c.Rank(), c.Size())
			return c.Do(ctx, tutti.AllReduce(sum, sum, tutti.Sum))
		}, func() error { state.apply(sum[0]); return nil })
		s := status{tally: state, Door: group.Door(), Members: members}
		_, measure := asked.LoadAndDelete("measure")
		if _, wanted := asked.LoadAndDelete("report"); err == nil && (wanted || measure) {
			if measure {
				descriptors, _ := os.ReadDir("/proc/self/fd")
				s.Descriptors, s.Goroutines = len(descriptors), runtime.NumGoroutine()
				s.Memory, err = memory()
			}
			_ = reports.Encode(report{Status: s})
		}
		time.Sleep(time.Millisecond)
	}
	_ = reports.Encode(report{Err: err.Error()})
}

// troupe is an elastic group, as the test knows it.
type troupe struct {
	t           *testing.T
	job         job
	doors       []string
	environment []string
	hashes      []uint64 // of an undisturbed run, by step
	steps       uint64
}

func (g *troupe) add(wrapper []string, environment ...string) {
	g.job = append(g.job, spawn(g.t, wrapper, slices.Concat(g.environment,
		[]string{roleVariable + "=elastic", "TUTTI_SECRET=s", "TUTTI_JOIN=" + strings.Join(g.doors, ",")}, environment)...))
	// A member that is stopped or cut off for twice the silence limit rightly says so.
	g.job[len(g.job)-1].mayWarn = "the group cannot go on until a majority of its members answers"
}

// ask checks the state of some members, each just after a step.
func (g *troupe) ask(some job, what string) (all []status) {
	g.t.Helper()
	for _, r := range some.do(order{Do: what}) {
		for uint64(len(g.hashes)) <= r.Status.Steps {
			next := tally{}
			if step := len(g.hashes) - 1; step >= 0 {
				next.Hash = g.hashes[step]
				next.apply(share(uint64(step), 0, 1))
			}
			g.hashes = append(g.hashes, next.Hash)
		}
		if r.Status.Hash != g.hashes[r.Status.Steps] || r.Status.Steps < g.steps {
			g.t.Fatalf("a member is at %+v, after step %d was seen", r.Status.tally, g.steps)
		}
		all = append(all, r.Status)
	}
	for _, s := range all {
		g.steps = max(g.steps, s.Steps)
	}
	return all
}

// await waits until some processes are a whole group.
func (g *troupe) await(some job) {
	g.t.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		all := g.ask(some, "report")
		if !slices.ContainsFunc(all, func(s status) bool { return len(s.Members) != len(some) || !slices.Equal(s.Members, all[0].Members) }) {
			g.doors = nil
			for _, s := range all {
				g.doors = append(g.doors, s.Door)
			}
			return
		}
	}
	g.t.Fatalf("%d processes never became one group", len(some))
}

var (
	chaosEvents = flag.Int("events", 300, "kills, stops and joins to put an elastic group through")
	chaosSeed   = flag.Uint64("seed", 1, "which ones")
)

func TestElasticOutlivesRandomKillsStopsAndJoins(t *testing.T) {
	silence := 400 * time.Millisecond // short, since each stop lasts about as long
	events, random := *chaosEvents, rand.New(rand.NewPCG(*chaosSeed, 0))
	if testing.Short() {
		events, silence = events/10, 4*silence
	}
	g := &troupe{t: t, environment: []string{"TUTTI_SILENCE_LIMIT=" + silence.String()}}
	join := func() { g.add(nil, "TUTTI_HOST_ID="+fmt.Sprint(random.IntN(2))) }
	join() // the veteran, which is stopped but never killed, so that it would show a leak
	g.await(g.job)
	level := func() status {
		for len(g.job) < 4 {
			join()
		}
		g.job[4:].signal(syscall.SIGKILL)
		g.job = g.job[:4]
		g.await(g.job)
		time.Sleep(silence) // for the last communicator to close
		return g.ask(g.job[:1], "measure")[0]
	}
	before := level()

	var counts [3]int
	for done := 0; done < events; g.await(g.job) {
		// Events come in bursts, so that they land in each other's repairs and admissions.
		// A stop needs three members around it, since the rules let a group end that loses its majority unseen.
		var stopped *process
		members := len(g.job)
		for burst := 1 + random.IntN(4); burst > 0; burst, done = burst-1, done+1 {
			victim := random.IntN(len(g.job))
			switch kind := random.IntN(7); {
			case kind < 3 && victim > 0 && g.job[victim] != stopped && (stopped == nil || members > 3):
				if victim < members {
					members--
				}
				g.job[victim].signal(syscall.SIGKILL)
				g.job = g.job.without(victim)
				counts[0]++
			case kind == 3 && stopped == nil && members >= 3:
				stopped = g.job[victim]
				stopped.signal(syscall.SIGSTOP)
				counts[1]++
			case len(g.job) < 7:
				join()
				counts[2]++
			default:
				done--
			}
			time.Sleep(time.Duration(random.IntN(6)) * time.Millisecond)
		}
		if stopped != nil {
			time.Sleep(time.Duration(random.Int64N(int64(2 * silence))))
			stopped.signal(syscall.SIGCONT)
		}
	}
	after := level()
	t.Logf("%d kills, %d stops and %d joins in %d steps; the veteran went from %+v to %+v", counts[0], counts[1], counts[2], g.steps, before, after)
	// Its links depend on its place among the hosts.
	if after.Descriptors > before.Descriptors+12 || after.Goroutines > before.Goroutines+12 || after.Memory > before.Memory+1<<20 {
		t.Error("it holds more than it did")
	}
}

func TestOneSideOfAnElasticGroupGoesOnAndTheOtherComesBack(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	g := &troupe{t: t, environment: []string{silenceSetting, "TUTTI_IFACE=eth0"}}
	for _, h := range []int{0, 0, 1, 1, 1} {
		g.add(hosts[h].enter())
		g.await(g.job)
	}
	hosts[0].ip("link set eth0 down")
	g.await(g.job[2:])
	g.job[:2].tell(order{Do: "report"})
	g.job[:2].stayBusy(2 * silence)
	hosts[0].ip("link set eth0 up")
	g.job[:2].succeed()
	g.await(g.job)
}
