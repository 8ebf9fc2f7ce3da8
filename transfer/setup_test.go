package transfer_test

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/transfer"
)

// patience turns a hang into a failure.
const patience = 2 * time.Minute

// path is a way for two agents to reach each other's memory.
type path struct {
	Name, Transport string
	Shareable       bool
	Devices         [2][]string // of each end
}

// The RDMA tests in the QEMU guest have other paths, and less memory.
var (
	paths = []path{
		{Name: "staged", Transport: "shm"},
		{Name: "shareable", Transport: "shm", Shareable: true},
		{Name: "tcp", Transport: "tcp"},
	}
	large = 32 << 20
)

func TestMain(m *testing.M) {
	need.DefaultSettings()
	if role := os.Getenv(roleVariable); role != "" {
		runRole(role)
		return
	}
	flag.Parse()
	if testing.Short() {
		large = min(large, 8<<20)
	}
	m.Run()
}

func (p path) options(end int, more ...tutti.Option) []tutti.Option {
	return append([]tutti.Option{
		tutti.WithSecret("for tests"), tutti.WithTransports(p.Transport), tutti.WithRDMADevices(p.Devices[end]...),
		tutti.WithSilenceLimit(30 * time.Second), tutti.WithLogLevel(slog.LevelError),
	}, more...)
}

func (p path) memory(size int) (bytes []byte, free func()) {
	if !p.Shareable {
		return make([]byte, size), func() {}
	}
	bytes, err := transfer.Alloc[byte](size)
	if err != nil {
		panic(err)
	}
	return bytes, func() { _ = transfer.Free(bytes) }
}

func onEachPath(t *testing.T, test func(t *testing.T, p path)) {
	for _, p := range paths {
		t.Run(p.Name, func(t *testing.T) { test(t, p) })
	}
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func want(t testing.TB, got error, kinds ...error) {
	t.Helper()
	for _, kind := range kinds {
		if !errors.Is(got, kind) {
			t.Fatalf("got %v, want %v", got, kind)
		}
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// until polls for what no event announces.
func until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for ctx := bounded(t); !holds(); time.Sleep(100 * time.Microsecond) {
		if ctx.Err() != nil {
			t.Fatal("waited in vain until", what)
		}
	}
}

type agent struct {
	*transfer.Agent
	t    *testing.T
	path path
}

func (p path) listen(t *testing.T, end int, more ...tutti.Option) agent {
	t.Helper()
	a, err := transfer.Listen("127.0.0.1:0", p.options(end, more...)...)
	must(t, err)
	t.Cleanup(func() { _ = a.Close() })
	return agent{a, t, p}
}

func (p path) pair(t *testing.T, more ...tutti.Option) (a, b agent) {
	t.Helper()
	a, b = p.listen(t, 0, more...), p.listen(t, 1, more...)
	must(t, a.Link(bounded(t), b.Address())...)
	if got := a.Peers()[0].Transport; got != p.Transport {
		t.Fatalf("the link uses %s", got)
	}
	return a, b
}

// region is one that is filled with noise.
type region struct {
	*transfer.Region
	bytes []byte
}

func (a agent) cache(name string, access transfer.Access, size int, layout transfer.Layout) region {
	a.t.Helper()
	bytes, free := a.path.memory(size)
	fill(bytes)
	r, err := a.RegisterCache(name, tutti.BufferOf(bytes), access, layout)
	must(a.t, err)
	a.t.Cleanup(func() { r.Deregister(); free() })
	return region{r, bytes}
}

func (a agent) region(name string, access transfer.Access, size int) region {
	a.t.Helper()
	return a.cache(name, access, size, transfer.Layout{Layers: 1, Blocks: 1, BlockSize: size})
}

var fills atomic.Uint32

// fill repeats fresh noise, with a period that no block or frame has.
func fill(bytes []byte) {
	seed := fills.Add(1)
	n, _ := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(bytes[:min(len(bytes), 100_003)])
	for n < len(bytes) {
		n += copy(bytes[n:], bytes[:n])
	}
}

func (r region) all() transfer.Range { return transfer.Range{Size: len(r.bytes)} }

// await returns the next event of a kind.
func (a agent) await(kind transfer.EventKind) transfer.Event {
	a.t.Helper()
	for ctx := bounded(a.t); ; {
		e, err := a.NextEvent(ctx)
		must(a.t, err)
		if e.Kind == kind {
			return e
		}
	}
}

// notes returns the notifications that have come so far.
func (a agent) notes() (notes []string) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	for {
		e, err := a.NextEvent(ended)
		if err != nil {
			return notes
		}
		if e.Kind == transfer.Notified {
			notes = append(notes, string(e.Note))
		}
	}
}

func (a agent) awaitBytes(more int) {
	a.t.Helper()
	least := a.Stats().BytesReceived + uint64(more)
	until(a.t, "data came", func() bool { return a.Stats().BytesReceived >= least })
}
