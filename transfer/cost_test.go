package transfer_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/transfer"
)

// workload is many operations of one kind between two agents, each of which has a cache of one block for each operation.
type workload struct {
	t           testing.TB
	ctx         context.Context
	count       int
	from, to    *transfer.Agent
	src, dst    *transfer.Region
	destination []byte
}

const smallBlock = 64

func newWorkload(t testing.TB, p path, count int) *workload {
	w := &workload{t: t, ctx: bounded(t), count: count}
	w.from, w.src, _ = w.listen(p, 0)
	w.to, w.dst, w.destination = w.listen(p, 1)
	must(t, w.from.Link(w.ctx, w.to.Address())...)
	return w
}

func (w *workload) listen(p path, end int) (*transfer.Agent, *transfer.Region, []byte) {
	a, err := transfer.Listen("127.0.0.1:0", p.options(end)...)
	must(w.t, err)
	memory := make([]byte, w.count*smallBlock)
	layout := transfer.Layout{Layers: 1, Blocks: w.count, BlockSize: smallBlock}
	r, err := a.RegisterCache("kv", tutti.BufferOf(memory), transfer.Writable, layout)
	must(w.t, err)
	return a, r, memory
}

func (w *workload) grant(block int) *transfer.Grant {
	g, err := w.dst.Grant(transfer.Writable, []int{block})
	must(w.t, err)
	return g
}

func (w *workload) push(to transfer.Handle, block int) transfer.Op {
	return transfer.PushBlocks(to, w.src, transfer.Blocks{Dst: []int{block}, Src: []int{block}})
}

// grants starts all the transfers, each under a grant of its own, and revokes each grant when its transfer is done.
func (w *workload) grants() {
	grants, requests := make([]*transfer.Grant, w.count), make([]*transfer.Request, w.count)
	for i := range w.count {
		grants[i] = w.grant(i)
		requests[i] = w.from.Start(w.ctx, w.push(grants[i].Handle(), i))
	}
	for i, r := range requests {
		must(w.t, r.Wait(w.ctx))
		grants[i].Revoke()
	}
}

// revocations revokes each grant while the transfers under the others are open.
func (w *workload) revocations() {
	grants, requests := make([]*transfer.Grant, w.count), make([]*transfer.Request, w.count)
	for i := range w.count {
		grants[i] = w.grant(i)
	}
	for i := range w.count {
		requests[i] = w.from.Start(w.ctx, w.push(grants[i].Handle(), i))
	}
	for i := range w.count {
		grants[w.count-1-i].Revoke()
	}
	for _, r := range requests {
		<-r.Done()
	}
}

func (w *workload) cancellations() {
	ctx, cancel := context.WithCancel(w.ctx)
	requests := make([]*transfer.Request, w.count)
	for i := range requests {
		requests[i] = w.from.Start(ctx, w.push(w.dst.Handle(), i))
	}
	cancel()
	for _, r := range requests {
		<-r.Done()
	}
	must(w.t, w.from.Do(w.ctx, w.push(w.dst.Handle(), 0)))
}

func (w *workload) regions() {
	regions, requests := make([]*transfer.Region, w.count), make([]*transfer.Request, w.count)
	for i := range regions {
		var err error
		regions[i], err = w.to.Register(fmt.Sprint(i), tutti.BufferOf(w.destination[i*smallBlock:][:smallBlock]), transfer.Writable)
		must(w.t, err)
		requests[i] = w.from.Start(w.ctx, transfer.Push(regions[i].Handle(), w.src, transfer.Range{Size: smallBlock}))
	}
	for i, r := range requests {
		must(w.t, r.Wait(w.ctx))
		regions[i].Deregister()
	}
}

// notes has a goroutine wait for each note.
func (w *workload) notes() {
	_, err := w.to.NextEvent(w.ctx) // that of the link
	must(w.t, err)
	var readers sync.WaitGroup
	errs := make([]error, w.count)
	for i := range w.count {
		readers.Go(func() { _, errs[i] = w.to.NextEvent(w.ctx) })
	}
	for i := range w.count {
		must(w.t, w.from.Do(w.ctx, w.push(w.dst.Handle(), i).Notify(nil)))
	}
	readers.Wait()
	must(w.t, errs...)
}

func (w *workload) close() { must(w.t, w.from.Close(), w.to.Close()) }

var workloads = []struct {
	name string
	run  func(*workload)
}{
	{"grants", (*workload).grants}, {"revocations", (*workload).revocations}, {"cancellations", (*workload).cancellations},
	{"regions", (*workload).regions}, {"notes", (*workload).notes},
}

const few = 2000

func TestManyOperationsAtOnce(t *testing.T) {
	for _, c := range workloads {
		t.Run(c.name, func(t *testing.T) {
			w := newWorkload(t, path{Transport: "shm"}, few)
			c.run(w)
			w.close()
		})
	}
}

// This test counts work and not time. It runs the test above under Go's coverage counters, in another process.
// A search of all that is open, for each operation, would run some statement about a million times.
func TestNoStatementRunsMoreThanAFewTimesForEachOperation(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds the package again")
	}
	need.Program(t, "go")
	t.Parallel()
	profile := filepath.Join(t.TempDir(), "counts")
	output, err := exec.CommandContext(t.Context(), "go", "test", "-run=^TestManyOperationsAtOnce$",
		"-coverpkg=.,../internal/onesided", "-covermode=atomic", "-coverprofile="+profile).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	counts, err := os.ReadFile(profile)
	must(t, err)
	// The other files have the polling loop, whose counts depend on time.
	const files = "agent|events|flow|flowlist|grant|layout|lookup|op|peertable|region|request"
	counted := regexp.MustCompile(`(?m)/((?:` + files + `)\.go:\S+) \d+ (\d+)$`)
	operations, most := few*len(workloads), 0
	for _, block := range counted.FindAllStringSubmatch(string(counts), -1) {
		runs, err := strconv.Atoi(block[2])
		must(t, err)
		most = max(most, runs)
		if runs > 30*operations {
			t.Errorf("%s ran %d times for %d operations", block[1], runs, operations)
		}
	}
	if most < operations {
		t.Errorf("the counters missed the work: the highest is %d", most)
	}
}

func TestAPeerMapsAnAllocationOnceForAllItsRegions(t *testing.T) {
	const count, size = 100, 128 << 10
	p := path{Transport: "shm", Shareable: true}
	a, b := p.pair(t)
	dst := a.region("dst", transfer.Private, size)
	memory, free := p.memory(count * size)
	defer free()
	fill(memory)
	_, before := held(t)
	var regions []*transfer.Region
	pull := func(i int) {
		must(t, a.Do(bounded(t), transfer.Pull(dst.Region, regions[i].Handle(), dst.all())))
		if !bytes.Equal(dst.bytes, memory[i*size:][:size]) {
			t.Fatalf("region %d gave wrong bytes", i)
		}
	}
	for i := range count {
		r, err := b.Register(fmt.Sprint(i), tutti.BufferOf(memory[i*size:][:size]), transfer.ReadOnly)
		must(t, err)
		regions = append(regions, r)
		pull(i)
	}
	for i, r := range regions {
		pull(i)
		_, mappings := held(t)
		if mappings != before+1 {
			t.Fatalf("there are %d more mappings for %d regions", mappings-before, count-i)
		}
		r.Deregister()
	}
	until(t, "the mapping was dropped", func() bool {
		_, mappings := held(t)
		return mappings == before
	})
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// costOf returns the CPU time that both agents spend on a workload.
func costOf(b *testing.B, p path, count int, run func(*workload)) time.Duration {
	w := newWorkload(b, p, count)
	runtime.GC()
	before := cpuTime(b)
	run(w)
	cost := cpuTime(b) - before
	w.close()
	return cost
}

// BenchmarkTenfold reports how many times the CPU time of 2,000 operations it takes to do 20,000. That should be at most 15.
func BenchmarkTenfold(b *testing.B) {
	for _, c := range workloads {
		for _, p := range paths {
			if p.Shareable { // which makes no difference to transfers this small
				continue
			}
			b.Run(c.name+"/"+p.Transport, func(b *testing.B) {
				var small, tenfold time.Duration
				for b.Loop() {
					small += costOf(b, p, few, c.run)
					tenfold += costOf(b, p, 10*few, c.run)
				}
				b.ReportMetric(float64(tenfold)/float64(small), "cpu-ratio")
				b.ReportMetric(float64(tenfold)/float64(10*few*b.N), "cpu-ns/transfer")
			})
		}
	}
}
