package transfer_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

const roleVariable = "TEST_IS_AN_AGENT"

// role is what this program does as another process: it registers a region full of sevens, and follows orders.
type role struct {
	Path    path
	Address string
	Size    int
}

// order has the process push or pull until that fails, or with no handle close its agent.
type order struct {
	Theirs transfer.Handle
	Push   bool
}

type report struct {
	Own     transfer.Handle
	Err     string
	Revoked bool
	Began   time.Time // the transfer that failed
}

func runRole(text string) {
	check := func(errs ...error) {
		if err := errors.Join(errs...); err != nil {
			panic(err)
		}
	}
	var r role
	check(json.Unmarshal([]byte(text), &r))
	a, err := transfer.Listen(cmp.Or(r.Address, "127.0.0.1:0"), r.Path.options(1)...)
	check(err)
	memory, _ := r.Path.memory(r.Size)
	copy(memory, bytes.Repeat([]byte{7}, r.Size))
	own, err := a.Register("own", tutti.BufferOf(memory), transfer.Writable)
	reports, orders := json.NewEncoder(os.Stdout), json.NewDecoder(os.Stdin)
	check(err, reports.Encode(report{Own: own.Handle()}))
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	for o := (order{}); orders.Decode(&o) == nil && o.Theirs != (transfer.Handle{}); {
		op := transfer.Pull(own, o.Theirs, transfer.Range{Size: r.Size})
		if o.Push {
			op = transfer.Push(o.Theirs, own, transfer.Range{Size: r.Size})
		}
		var began time.Time
		for err = nil; err == nil; err = a.Do(ctx, op) {
			began = time.Now()
		}
		check(reports.Encode(report{Err: err.Error(), Revoked: errors.Is(err, transfer.ErrRevoked), Began: began}))
	}
	check(a.Close())
}

type process struct {
	t       *testing.T
	cmd     *exec.Cmd
	orders  *json.Encoder
	reports *json.Decoder
	region  transfer.Handle
}

func spawn(t *testing.T, r role) *process {
	t.Helper()
	self, err := os.Executable()
	text, _ := json.Marshal(r)
	p := &process{t: t, cmd: exec.CommandContext(bounded(t), self)}
	p.cmd.Env = append(os.Environ(), roleVariable+"="+string(text), "GORACE=atexit_sleep_ms=0")
	p.cmd.Stderr = os.Stderr
	stdin, inErr := p.cmd.StdinPipe()
	stdout, outErr := p.cmd.StdoutPipe()
	must(t, err, inErr, outErr, p.cmd.Start())
	t.Cleanup(p.kill)
	p.orders, p.reports = json.NewEncoder(stdin), json.NewDecoder(stdout)
	p.region = p.nextReport().Own
	return p
}

func (p *process) nextReport() (r report) {
	p.t.Helper()
	must(p.t, p.reports.Decode(&r))
	return r
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

// stop returns once the process has stopped.
func (p *process) stop() {
	var status syscall.WaitStatus
	must(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
	must(p.t, err)
}

func TestAStoppedPeerCannotTouchPagesThatWereTakenBack(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		owner, peer := p.listen(t, 0), spawn(t, role{Path: p, Size: large})
		must(t, owner.Link(bounded(t), peer.region.Peer())...)
		const blocks = 64
		all := make([]int, blocks)
		for i := range all {
			all[i] = i
		}
		for _, push := range []bool{true, false} {
			// The peer repeats its transfer, so a stop may fall between two. Each way to take pages back must hit one.
			for way, tries := 0, 0; way < 3; tries++ {
				if tries == 50 {
					t.Fatal("no stop fell within a transfer")
				}
				layout := transfer.Layout{Layers: 1, Blocks: blocks, BlockSize: large / blocks}
				pages := owner.cache("pages", transfer.Private, large, layout)
				grant, err := pages.Grant(transfer.Writable, all)
				before := owner.Stats()
				must(t, err, peer.orders.Encode(order{grant.Handle(), push}))
				until(t, "the transfer began", func() bool {
					now := owner.Stats()
					return now.BytesReceived+now.BytesSent > before.BytesReceived+before.BytesSent+1000
				})
				peer.stop()
				[]func(){grant.Revoke, pages.Revoke, pages.Deregister}[way]()
				revokedAt := time.Now()
				fill(pages.bytes)
				refilled := slices.Clone(pages.bytes)
				must(t, peer.cmd.Process.Signal(syscall.SIGCONT))
				r := peer.nextReport()
				_, _ = owner.Lookup(bounded(t), peer.region.Peer(), "own") // behind all that it has sent
				if !bytes.Equal(pages.bytes, refilled) {
					t.Fatal("the pages changed")
				}
				if r.Began.Before(revokedAt) && r.Revoked {
					way++
				} else if !r.Revoked && !strings.Contains(r.Err, "unknown region") {
					t.Fatalf("the peer got %q", r.Err)
				}
				pages.Deregister()
			}
		}
	})
}

func TestADeathUnlinksAndARestartMakesOldHandlesStale(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, first := p.listen(t, 0), spawn(t, role{Path: p, Size: 1 << 20})
		own, address := a.region("own", transfer.Private, 1<<20), first.region.Peer()
		must(t, a.Link(bounded(t), address)...)
		r := a.Start(bounded(t), transfer.Push(first.region, own.Region, slices.Repeat([]transfer.Range{own.all()}, 1<<20)...))
		first.kill()
		want(t, r.Wait(bounded(t)), transfer.ErrStale)
		if e := a.await(transfer.Unlinked); e.Peer != address || !errors.Is(e.Err, transfer.ErrStale) || a.Peers() != nil {
			t.Fatalf("got %+v", e)
		}
		spawn(t, role{Path: p, Address: address, Size: 1 << 20})
		old := transfer.Pull(own.Region, first.region, own.all())
		want(t, a.Do(bounded(t), old), transfer.ErrStale)
		must(t, a.Link(bounded(t), address)...)
		want(t, a.Do(bounded(t), old), transfer.ErrStale)
		fresh, err := a.Lookup(bounded(t), address, "own")
		must(t, err, a.Do(bounded(t), transfer.Pull(own.Region, fresh, own.all())))
		if bytes.Count(own.bytes, []byte{7}) != len(own.bytes) {
			t.Error("wrong bytes")
		}
	})
}

func TestAStoppedPeerHoldsUpNoCancelAndIsUnlinkedAsSilent(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		t.Parallel()
		a, peer := p.listen(t, 0, tutti.WithSilenceLimit(4*time.Second)), spawn(t, role{Path: p, Size: 1 << 20})
		own := a.region("own", transfer.Private, 1<<20)
		must(t, a.Link(bounded(t), peer.region.Peer())...)
		peer.stop()
		push := transfer.Push(peer.region, own.Region, own.all())
		waiting := a.Start(bounded(t), push)
		want(t, a.Start(bounded(t), push).Cancel(), context.Canceled, transfer.ErrUnconfirmed)
		if err := waiting.Wait(bounded(t)); !errors.Is(err, transfer.ErrNotLinked) || !strings.Contains(err.Error(), "silent") {
			t.Errorf("got %v", err)
		}
	})
}

func TestACancelledPushStaysUnconfirmedIfItsLinkEndsFirst(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, peer := p.listen(t, 0), spawn(t, role{Path: p, Size: 8})
		own := a.region("own", transfer.Private, 8)
		must(t, a.Link(bounded(t), peer.region.Peer())...)
		peer.stop()
		ctx, cancel := context.WithCancel(bounded(t))
		r := a.Start(ctx, transfer.Push(peer.region, own.Region, own.all()))
		cancel()
		own.Revoke() // by which time it has given up
		unlinked := make(chan []error)
		go func() { unlinked <- a.Unlink(bounded(t), peer.region.Peer()) }()
		until(t, "the unlink began", func() bool { return a.Peers()[0].State == "unlinking" })
		_, err := a.Lookup(bounded(t), peer.region.Peer(), "own")
		want(t, err, transfer.ErrNotLinked)
		a.ForceUnlink(peer.region.Peer())
		want(t, r.Wait(bounded(t)), transfer.ErrUnconfirmed)
		want(t, (<-unlinked)[0], transfer.ErrNotLinked)
	})
}

// held counts the file descriptors and the shared mappings of this process.
func held(t *testing.T) (descriptors, mappings int) {
	runtime.GC()
	open, err := os.ReadDir("/proc/self/fd")
	maps, mapsErr := os.ReadFile("/proc/self/maps")
	must(t, err, mapsErr)
	return len(open), bytes.Count(maps, []byte("memfd:"))
}

func TestManyShortLivedPeersLeaveNothingBehind(t *testing.T) {
	peers := 200
	if testing.Short() {
		peers = 20
	}
	onEachPath(t, func(t *testing.T, p path) {
		a := p.listen(t, 0)
		own := a.region("own", transfer.Private, 256<<10)
		descriptors, mappings := held(t)
		for range peers / 10 {
			var batch []*process
			var addresses []string
			for i := range 10 {
				batch = append(batch, spawn(t, role{Path: p, Size: len(own.bytes)}))
				addresses = append(addresses, batch[i].region.Peer())
			}
			must(t, a.Link(bounded(t), addresses...)...)
			for i, peer := range batch {
				must(t, a.Do(bounded(t), transfer.Pull(own.Region, peer.region, own.all())))
				must(t, a.Do(bounded(t), transfer.Push(peer.region, own.Region, own.all())))
				switch {
				case i%2 == 0:
				case i%4 == 1:
					must(t, a.Unlink(bounded(t), addresses[i])...)
				default:
					must(t, peer.orders.Encode(order{}), peer.cmd.Wait())
				}
				peer.kill()
				if e := a.await(transfer.Unlinked); e.Peer != addresses[i] || (e.Err != nil) != (i%2 == 0) {
					t.Fatalf("peer %d: got %+v", i, e)
				}
			}
		}
		s := a.Stats()
		if s.Link.Successes != peers || s.Link.Failures != 0 || s.Unlink.Successes != peers/2 || s.Unlink.Failures != peers/2 {
			t.Errorf("got %+v", s)
		}
		until(t, fmt.Sprintf("%d descriptors and %d mappings were left", descriptors, mappings), func() bool {
			d, m := held(t)
			return d <= descriptors && m <= mappings
		})
	})
}
