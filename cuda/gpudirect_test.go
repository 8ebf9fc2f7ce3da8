package cuda

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/testutil/rdmahost"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
)

// fakeProcesses counts the fake drivers on fabrics, whose device addresses must all differ as those of one process do.
var fakeProcesses atomic.Uint64

// limitedHost is the letter of a host that has a memlock limit.
const limitedHost = 'l'

// onFabric runs a scenario on hosts that a fake RDMA fabric joins. The ranks of a host take its GPUs in turn, from the last.
func onFabric(t *testing.T, l layout, newHost func(*verbstest.Fabric) *verbstest.Host, scenario func(*world), options ...tutti.Option) {
	fabric, machine := verbstest.NewFabric(t), &fakeMachine{t: t}
	hosts, systems := make(map[byte]*verbstest.Host), make(map[byte]*verbs.System)
	inGoroutines(t, l, scenario, func(w *world) {
		letter := l[w.number]
		if hosts[letter] == nil {
			hosts[letter] = newHost(fabric)
			systems[letter] = rdmahost.System(t, hosts[letter])
			if letter == limitedHost {
				rdmahost.LimitMemlock(systems[letter])
			}
		}
		w.fake = machine.process(len(hosts[letter].Sysfs.GPUs) - 1 - strings.Count(string(l[:w.number]), string(letter)))
		w.fake.fabricHost, w.fake.base = hosts[letter], gpu.Pointer(fakeProcesses.Add(1)%128+1)<<38
		_, device := machine.openDriver(w.fake)
		w.device, w.driver = &Device{Report{Backend: CUDA}, device}, w.fake
		w.options = append(slices.Clone(options), tutti.Option(settings.GiveRDMASystem(systems[letter])))
	})
}

func dgxWith(dmabuf, peermem bool) func(*verbstest.Fabric) *verbstest.Host {
	return func(f *verbstest.Fabric) *verbstest.Host {
		host := f.DGX()
		host.SetGPUDirect(dmabuf, peermem)
		return host
	}
}

const directSize = 6<<20 + 3

// largeSums makes the links, and then returns the share of a large AllReduce that this host's adapters move in device memory.
func (w *world) largeSums() float64 {
	data := w.alloc(directSize)
	w.sum(data, 1)
	w.meet("linked")
	before := w.fake.fabricHost.GPUBytes()
	w.meet("counted")
	w.sum(data, 2)
	w.meet("summed")
	return float64(w.fake.fabricHost.GPUBytes()-before) / (2 * directSize)
}

func TestEachRanksNearestAdapterUsesItsGPUsMemoryInPlace(t *testing.T) {
	for _, dmabuf := range []bool{true, false} {
		onFabric(t, "aabb", dgxWith(dmabuf, !dmabuf), func(w *world) {
			share, link := w.largeSums(), w.Links()[0]
			if want := fmt.Sprintf("mlx5_%d:1", w.fake.self.Ordinal); share != 1 || !slices.Equal(link.Rails, []string{want}) {
				w.Errorf("%v of the data went directly, on %v", share, link.Rails)
			}
			if link.Stats.BytesCopied > link.Stats.BytesSent/100 {
				w.Errorf("the CPU copied %d bytes", link.Stats.BytesCopied)
			}
		})
	}
}

func TestWithoutGPUDirectThePinnedRingIsUsedInPlaceAndTheReasonIsKnown(t *testing.T) {
	broken := func(f *verbstest.Fabric) *verbstest.Host {
		host := dgxWith(true, false)(f)
		host.BreakPeerToPeer()
		return host
	}
	virtual := func(f *verbstest.Fabric) *verbstest.Host {
		host := f.SRIOV()
		host.SetGPUDirect(true, false)
		return host
	}
	for _, c := range []struct {
		host    func(*verbstest.Fabric) *verbstest.Host
		options []tutti.Option
		why     string
	}{
		{dgxWith(false, false), nil, "nvidia-peermem is not loaded, and dmabuf does not work"},
		{broken, nil, "a test gave wrong data"},
		{dgxWith(true, true), []tutti.Option{tutti.WithGPUDirect(false)}, "TUTTI_GPUDIRECT is off"},
		{virtual, nil, "is PHB"},
		{virtual, []tutti.Option{tutti.WithGPUDirect(true)}, ""},
	} {
		onFabric(t, "ab", c.host, func(w *world) {
			values, err := settings.Resolve(nil, w.options)
			w.must(err)
			provider := verbs.Provider{Config: *network.RDMA(values), GPU: values.Device.(*gpu.Device).ForAdapters}
			err = provider.ReachesGPU()
			share, stats := w.largeSums(), w.Links()[0].Stats
			if (share > 0) != (c.why == "") || !strings.Contains(fmt.Sprint(err), c.why) || stats.BytesCopied > stats.BytesSent/100 {
				w.Errorf("want %q: got %v, with %v of the data direct and %d bytes copied", c.why, err, share, stats.BytesCopied)
			}
		}, c.options...)
	}
}

// largeTrial is an operation whose transfers are large enough for GPUDirect. The same seed gives all ranks the same one.
func (w *world) largeTrial(kind string, seed uint64) trial {
	const most = 300_001
	for random := rand.New(rand.NewPCG(seed, 0)); ; {
		if t := newTrial(random, kind, elem.Int32, tutti.Sum, w.Rank(), w.Size(), most); t.size > 2*4*most*w.Size() {
			return t
		}
	}
}

func TestRanksWithAndWithoutGPUDirectGiveTheBitsOfTheCPU(t *testing.T) {
	hosts := 0
	allButOne := func(f *verbstest.Fabric) *verbstest.Host {
		hosts++
		return dgxWith(hosts != 2, false)(f)
	}
	onFabric(t, "abc", allButOne, func(w *world) {
		arena := w.alloc(8 << 20)
		for seed, kind := range kinds {
			w.compare(w.largeTrial(kind, uint64(seed)), elem.Int32, uint64(seed), arena, seed%2 == 0)
		}
		w.meet("done")
		if direct := w.fake.fabricHost.GPUBytes() > 0; direct != (w.Rank() != 1) {
			w.Errorf("rank %d used GPUDirect: %v", w.Rank(), direct)
		}
	}, tutti.WithRDMADevices("mlx5_7"), tutti.WithChunkSize(400_000))
}

func TestGPUDirectIsExactWhenALinkFallsBackToTCPInTheMiddleOfAPlan(t *testing.T) {
	for seed, kind := range []string{"AllReduce", "Reduce", "Broadcast", "AllGather", "ReduceScatter", "AllToAll"} {
		var faults fault.Set
		reset := fault.Reset(fault.RDMA).Nth(2) // the first data, after its RTS
		onFabric(t, "abc", dgxWith(true, false), func(w *world) {
			trial, arena := w.largeTrial(kind, uint64(seed)), w.alloc(8<<20)
			host := noise(uint64(w.Rank()), trial.size, elem.Int32)
			arena = w.upload(arena, host)
			w.must(w.Do(w.ctx, tutti.AllToAll(make([]byte, 3<<20), make([]byte, 3<<20)))) // which makes all links
			w.must(w.Do(w.ctx, trial.ops(viewsOf(tutti.BufferOf(host), elem.Int32))...))
			w.meet("ready")
			if w.Rank() == 0 {
				w.must(faults.Arm(reset, fault.Refuse(fault.RDMA)))
			}
			w.meet("armed")
			w.must(w.enqueue(trial.ops(viewsOf(arena, elem.Int32))...).Wait(w.ctx))
			w.same(arena, host, trial.name)
		}, tutti.WithFaults(&faults), tutti.WithRDMADevices("mlx5_7"))
		if faults.Hits(reset) == 0 {
			t.Errorf("no fault struck the %s", kind)
		}
	}
}

func TestGPUDirectGoesOnThroughThePinnedRingWhenItsAdapterGoesDown(t *testing.T) {
	onFabric(t, "ab", dgxWith(true, false), func(w *world) {
		data, host := w.alloc(directSize), w.fake.fabricHost
		w.sum(data, 1)
		w.meet("linked")
		if adapter := host.Adapter("mlx5_7"); w.Rank() == 0 {
			adapter.Throttle(4 << 20)
			before := host.GPUBytes()
			go func() {
				w.until("the sum is under way", func() bool { return host.GPUBytes() > before })
				adapter.SetUp(false)
			}()
		}
		w.sum(data, 2)
		if link := w.Links()[0]; len(link.Rails) != 7 {
			w.Errorf("got %+v", link)
		}
	})
}

// The lone rank's rings are small, and its peers' replay rings are not. So their frames are offered whole, header and all.
func TestAFrameThatWasFetchedForItsHeaderReachesTheGPUThroughTheRing(t *testing.T) {
	onFabric(t, "allllllll", dgxWith(true, false), func(w *world) {
		counts := append([]int{0, 256 << 10}, slices.Repeat([]int{64 << 10}, 7)...)
		dst, src := w.alloc(704<<10), w.alloc(256<<10).Slice(0, counts[w.Rank()])
		for value := range byte(2) { // the first call makes the links
			w.upload(src, slices.Repeat([]byte{value + 1}, src.Len()))
			w.must(w.Do(w.ctx, tutti.GatherV(dst, src, counts, nil, 0)))
			if w.Rank() == 0 {
				w.holds(dst, value+1)
			}
		}
	}, tutti.WithGPUDirect(true))
}

func TestAdaptersReadDeviceRegionsInPlace(t *testing.T) {
	onFabric(t, "ab", dgxWith(true, false), func(w *world) {
		transfers(false)(w)
		if w.fake.fabricHost.GPUBytes() == 0 {
			w.Error("no adapter touched the GPU")
		}
	})
}
