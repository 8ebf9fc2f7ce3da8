package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti"
)

// This file is the program of a rank: it follows orders from standard input, and reports on each.

type order struct {
	Do         string
	ID         [len(tutti.ID{})]byte
	Size, Rank int
	Count      int
	Time       time.Duration // the deadline, or how long to compute
	OnParent   bool          // of the latest communicator
	Exclude    []int
	Color, Key int
	Yes        bool
	Settings   []string // names in namedOptions
}

type report struct {
	Err        string
	Culprit    int // -1 unless the error is a PeerError
	Absent     []int
	Mismatch   bool
	At         time.Time
	CPU        time.Duration // spent on the order
	ID         [len(tutti.ID{})]byte
	Bytes      int
	Links      tutti.LinkStats
	Status     status
	Yes        bool
	Rank, Size int // of the latest communicator
	Previous   []int
	Warnings   string // all so far, if they are kept
}

type rankProgram struct {
	comm, parent *tutti.Comm
	pending      *tutti.Request
	reports      *json.Encoder
	warnings     lockedText
}

// lockedText is a log that one goroutine may read while others write it.
type lockedText struct {
	mu   sync.Mutex
	text []byte
}

func (l *lockedText) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, b...)
	return len(b), nil
}

func (l *lockedText) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text)
}

func followOrders() {
	p := rankProgram{reports: json.NewEncoder(os.Stdout)}
	for orders := json.NewDecoder(os.Stdin); ; {
		var o order
		if orders.Decode(&o) != nil {
			return
		}
		var r report
		before := cpuTime()
		err := p.follow(o, &r)
		r.CPU = cpuTime() - before
		p.report(r, err)
	}
}

func (p *rankProgram) report(r report, err error) {
	r.At, r.Culprit, r.Mismatch = time.Now(), -1, errors.Is(err, tutti.ErrMismatch)
	if err != nil {
		r.Err = err.Error()
	}
	if peer, ok := errors.AsType[*tutti.PeerError](err); ok {
		r.Culprit = peer.Rank
	}
	if wait, ok := errors.AsType[*tutti.WaitError](err); ok {
		r.Absent = wait.Absent
	}
	if p.comm != nil {
		r.Rank, r.Size, r.Previous = p.comm.Rank(), p.comm.Size(), p.comm.PreviousRanks()
	}
	r.Warnings = p.warnings.String()
	_ = p.reports.Encode(r) // the test would miss it
}

func (p *rankProgram) follow(o order, r *report) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(o.Time, patience))
	defer cancel()
	if o.OnParent {
		p.comm, p.parent = p.parent, p.comm
		defer func() { p.comm, p.parent = p.parent, p.comm }()
	}
	switch o.Do {
	case "make an ID":
		r.ID, err = tutti.NewID()
	case "init":
		p.comm, err = tutti.Init(ctx, o.ID, o.Size, o.Rank, o.options()...)
	case "sum":
		err = p.sum(ctx, o.Count)
	case "sum until it fails": // reports once it is under way, too
		for p.report(report{}, p.sum(ctx, o.Count)); err == nil; {
			err = p.sum(ctx, o.Count)
		}
	case "sum for a while":
		ctx = context.WithoutCancel(ctx)
		for began, over := time.Now(), []int{0}; over[0] == 0 && err == nil; r.Bytes++ {
			over[0] = int(time.Since(began) / o.Time)
			err = errors.Join(p.sum(ctx, o.Count), p.comm.Do(ctx, tutti.AllReduce(over, over, tutti.Max)))
		}
	case "exercise":
		err = p.exercise(ctx, o.Count)
	case "broadcast":
		data := make([]int64, o.Count)
		err = p.comm.Do(ctx, tutti.Broadcast(data, data, o.Rank))
	case "exchange":
		data := make([]int64, o.Count*p.comm.Size())
		err = p.comm.Do(ctx, tutti.AllToAll(data, data))
	case "send":
		data := make([]int64, o.Count)
		err = p.comm.Do(ctx, []tutti.Op{tutti.Send(data, 1, 0), tutti.Recv(data, 0, 0)}[p.comm.Rank()])
	case "sleep":
		time.Sleep(o.Time)
	case "compute":
		for began := time.Now(); time.Since(began) < o.Time; {
			spin()
		}
	case "close and exit":
		if p.parent != nil {
			_ = p.parent.Close() // it may have failed
		}
		p.report(report{}, p.comm.Close())
		os.Exit(0)
	case "keep warnings":
		log.SetOutput(&p.warnings)
	case "limit descriptors":
		err = limitDescriptors(o.Count, o.Yes)
	case "measure memory":
		r.Bytes, err = memory()
	default:
		err = p.regroup(ctx, o, r)
	}
	return err
}

var sink uint64

// spin makes no calls, so only a signal can preempt it.
func spin() {
	hash := sink
	for i := range uint64(50_000_000) {
		hash = hash*31 + i
	}
	sink = hash
}

func value(rank, i int) int64 { return int64(rank+1) * (int64(i) + 1<<33) }

func fill(rank, count int) []int64 {
	data := make([]int64, count)
	for i := range data {
		data[i] = value(rank, i)
	}
	return data
}

func check(name string, got []int64, want func(i int) int64) error {
	for i := range got {
		if got[i] != want(i) {
			return fmt.Errorf("%s: element %d is %d, want %d", name, i, got[i], want(i))
		}
	}
	return nil
}

func (p *rankProgram) total(i int) int64 { return value(p.comm.Size()*(p.comm.Size()+1)/2-1, i) }

func (p *rankProgram) sum(ctx context.Context, count int) error {
	data := fill(p.comm.Rank(), count)
	if err := p.comm.Do(ctx, tutti.AllReduce(data, data, tutti.Sum)); err != nil {
		return err
	}
	return check("AllReduce", data, p.total)
}

// exercise runs and checks each collective, with blocks of count elements.
func (p *rankProgram) exercise(ctx context.Context, count int) (err error) {
	rank, size := p.comm.Rank(), p.comm.Size()
	all, dst, root := fill(rank, size*count), make([]int64, size*count), size-1
	src, one := all[:count], dst[:count]
	run := func(name string, got []int64, want func(int) int64, ops ...tutti.Op) {
		if clear(dst); err == nil {
			err = p.comm.Do(ctx, ops...)
		}
		if rooted := name == "Reduce" || name == "Gather"; err == nil && (!rooted || rank == root) {
			err = check(name, got, want)
		}
	}
	gathered := func(i int) int64 { return value(i/count, i%count) }
	left := (rank + size - 1) % size
	run("AllReduce", dst, p.total, tutti.AllReduce(dst, all, tutti.Sum))
	run("Reduce", dst, p.total, tutti.Reduce(dst, all, tutti.Sum, root))
	run("ReduceScatter", one, func(i int) int64 { return p.total(rank*count + i) }, tutti.ReduceScatter(one, all, tutti.Sum))
	run("Broadcast", dst, func(i int) int64 { return value(root, i) }, tutti.Broadcast(dst, all, root))
	run("AllGather", dst, gathered, tutti.AllGather(dst, src))
	run("Gather", dst, gathered, tutti.Gather(dst, src, root))
	run("Scatter", one, func(i int) int64 { return value(root, rank*count+i) }, tutti.Scatter(one, all, root))
	run("Recv", dst, func(i int) int64 { return value(left, i) }, tutti.Send(all, (rank+1)%size, 0), tutti.Recv(dst, left, 0))
	run("AllToAll", all, func(i int) int64 { return value(i/count, rank*count+i%count) }, tutti.AllToAll(all, all), tutti.Barrier())
	return err
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// memory returns the live heap, and this rank's share of the shared memory that it has touched.
func memory() (int, error) {
	debug.FreeOSMemory()
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	rollup, err := os.ReadFile("/proc/self/smaps_rollup")
	if err != nil {
		return 0, err
	}
	var sharedKiB int
	_, line, _ := strings.Cut(string(rollup), "Pss_Shmem:")
	_, err = fmt.Sscan(line, &sharedKiB)
	return int(heap.HeapAlloc) + sharedKiB<<10, err
}
