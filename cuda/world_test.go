package cuda

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// A scenario is one rank's part in a test. It runs as goroutines on fake drivers, and as processes on a real GPU.

var scenarioTimeout = flag.Duration("scenario-timeout", 3*time.Minute, "the time after which the ranks of one scenario give up")

// world is one rank's view of a test: its communicator, device and stream, and a way to reach the other ranks without them.
type world struct {
	*testing.T
	*tutti.Comm
	ctx     context.Context
	device  *Device
	driver  gpu.Driver
	fake    *fakeDriver // nil on a GPU
	stream  gpu.Stream
	options []tutti.Option
	number  int    // among the processes
	dir     string // a directory through which the ranks exchange notes
}

// layout has a letter for each rank, which names its host. A capital puts the rank on a second GPU, and a dot is a process
// that is not a rank yet. The letters may be followed by " apart", which treats each rank as having a GPU of its own,
// and by " in one process".
type layout string

func (l layout) letters() string    { return strings.Fields(string(l))[0] }
func (l layout) size() int          { return len(strings.TrimRight(l.letters(), ".")) }
func (l layout) apart() bool        { return strings.Contains(string(l), " apart") }
func (l layout) inOneProcess() bool { return strings.Contains(string(l), " in one process") }

func TestMain(m *testing.M) {
	need.DefaultSettings()
	m.Run()
}

func (w *world) must(errs ...error) {
	w.Helper()
	if err := errors.Join(errs...); err != nil {
		w.Fatalf("process %d: %v", w.number, err)
	}
}

func (w *world) want(got, kind error) {
	w.Helper()
	if !errors.Is(got, kind) {
		w.Fatalf("process %d: got %v, want %v", w.number, got, kind)
	}
}

func (w *world) until(what string, holds func() bool) {
	w.Helper()
	for !holds() {
		time.Sleep(200 * time.Microsecond)
		if w.ctx.Err() != nil {
			w.Fatalf("process %d waited in vain until %s", w.number, what)
		}
	}
}

func (w *world) post(name, text string) {
	path := filepath.Join(w.dir, name)
	w.must(os.WriteFile(path+".new", []byte(text), 0o600), os.Rename(path+".new", path))
}

func (w *world) collect(name string) (text []byte) {
	w.until(name+" came", func() bool {
		var err error
		text, err = os.ReadFile(filepath.Join(w.dir, name))
		return err == nil
	})
	return text
}

// meet waits for all ranks, without the communicator.
func (w *world) meet(name string) {
	w.post(fmt.Sprint(name, w.Rank()), "")
	for rank := range w.Size() {
		w.collect(fmt.Sprint(name, rank))
	}
}

func (w *world) postID(name string, id tutti.ID, err error) {
	text, _ := id.MarshalText()
	w.must(err)
	w.post(name, string(text))
}

func (w *world) collectID(name string) (id tutti.ID) {
	w.must(id.UnmarshalText(w.collect(name)))
	return id
}

func (w *world) adopt(c *tutti.Comm, err error) {
	w.Helper()
	w.must(err)
	w.Cleanup(func() { _ = c.Close() })
	w.Comm = c
}

func (w *world) play(l layout, scenario func(*world)) {
	var err error
	host := strings.ToLower(strings.Replace(string(l[w.number]), ".", "a", 1))
	w.options = append(w.options, WithDevice(w.device), tutti.WithInterfaces("lo"),
		tutti.WithSilenceLimit(time.Minute), tutti.WithHostID(host), tutti.WithLogLevel(slog.LevelError),
		tutti.WithSeparateGPUs(l.apart()))
	w.stream, err = w.driver.NewStream()
	w.must(err)
	if w.number == 0 {
		id, err := tutti.NewID(w.options...)
		w.postID("id", id, err)
	}
	if w.number < l.size() {
		w.adopt(tutti.Init(w.ctx, w.collectID("id"), l.size(), w.number, w.options...))
	}
	scenario(w)
}

// onFakes runs a scenario with a goroutine for each rank, and a fake driver for each process.
// The prepare functions may change each rank first.
func onFakes(t *testing.T, l layout, scenario func(*world), prepare ...func(*world)) {
	machine := &fakeMachine{t: t}
	var fake *fakeDriver
	var device *gpu.Device
	inGoroutines(t, l, scenario, func(w *world) {
		if fake == nil || !l.inOneProcess() {
			ordinal := 0
			if letter := l[w.number]; letter >= 'A' && letter <= 'Z' {
				ordinal = 1
			}
			fake, device = machine.open(ordinal)
		}
		w.device, w.driver, w.fake = &Device{Report{Backend: CUDA}, device}, fake, fake
		for _, change := range prepare {
			change(w)
		}
	})
}

// inGoroutines runs a scenario with a goroutine for each rank, to which equip gives its device and driver.
func inGoroutines(t *testing.T, l layout, scenario func(*world), equip func(*world)) {
	ctx, cancel := context.WithTimeout(t.Context(), *scenarioTimeout)
	defer cancel()
	dir := t.TempDir()
	var ranks sync.WaitGroup
	for number := range l.letters() {
		w := &world{T: t, ctx: ctx, number: number, dir: dir}
		equip(w)
		ranks.Go(func() {
			defer func() {
				if t.Failed() {
					cancel()
				}
			}()
			w.play(l, scenario)
		})
	}
	ranks.Wait()
}

const roleVariable = "TEST_IS_ON_A_GPU"

var wrapper = flag.String("wrapper", "", "a command to start each process under, such as compute-sanitizer")

// onAGPU runs the calling test again in a process for each rank. One that stops is resumed when another has posted "resume".
func onAGPU(t *testing.T, l layout, scenario func(*world)) {
	ctx, cancel := context.WithTimeout(t.Context(), *scenarioTimeout)
	defer cancel()
	device, err := Open(0, RequireGPU)
	if err != nil {
		t.Skip("needs a GPU:", err)
	}
	if number, dir, isRank := strings.Cut(os.Getenv(roleVariable), " "); isRank {
		if l.inOneProcess() {
			inGoroutines(t, l, scenario, func(w *world) {
				w.device = device
				w.driver, err = installed.open(0)
				w.must(err)
			})
			return
		}
		w := &world{T: t, ctx: ctx, device: device, dir: dir}
		w.number, _ = strconv.Atoi(number)
		w.driver, err = installed.open(0)
		w.must(err)
		w.play(l, scenario)
		return
	}
	parent := &world{T: t, ctx: ctx, dir: t.TempDir(), number: -1}
	var ranks sync.WaitGroup
	for number := range l.letters() {
		if number > 0 && l.inOneProcess() {
			break
		}
		pattern := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
		command := append(strings.Fields(*wrapper), os.Args[0], "-test.run="+pattern, fmt.Sprint("-test.short=", testing.Short()),
			fmt.Sprint("-scenario-timeout=", *scenarioTimeout*9/10))
		cmd := exec.CommandContext(ctx, command[0], command[1:]...)
		var output strings.Builder
		cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%d %s", roleVariable, number, parent.dir))
		cmd.Stdout, cmd.Stderr = &output, &output
		parent.must(cmd.Start())
		go func() {
			for ctx.Err() == nil {
				if _, err := os.Stat(filepath.Join(parent.dir, "resume")); err == nil {
					_ = cmd.Process.Signal(syscall.SIGCONT)
				}
				time.Sleep(10 * time.Millisecond)
			}
		}()
		ranks.Go(func() {
			err := cmd.Wait()
			_, statErr := os.Stat(filepath.Join(parent.dir, fmt.Sprint("dying ", number)))
			killedItself := statErr == nil
			if err != nil && !killedItself {
				t.Errorf("%v: %s", err, output.String()[:min(output.Len(), 3000)])
				time.AfterFunc(time.Second, cancel)
			}
		})
	}
	ranks.Wait()
}

// skipUnderSanitizer skips a test that compute-sanitizer cannot run. The checks give that tool the short tests.
func skipUnderSanitizer(t *testing.T, reason string) {
	if testing.Short() {
		t.Skip("needs a GPU without compute-sanitizer, which", reason)
	}
}

// mapWindowsForSanitizer runs a first collective before any is queued, since compute-sanitizer knows only what was mapped before a kernel was queued.
func (w *world) mapWindowsForSanitizer(data tutti.Buffer) {
	if testing.Short() && w.fake == nil {
		w.sum(data.Slice(0, 8), 1)
	}
}

// die ends a rank as abruptly as can be.
func (w *world) die() {
	if w.fake != nil {
		w.Abort()
		return
	}
	w.post(fmt.Sprint("dying ", w.number), "")
	w.must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
}

func (w *world) alloc(size int) tutti.Buffer {
	b, err := Alloc[byte](w.device, size)
	w.must(err)
	return b
}

func (w *world) upload(to tutti.Buffer, from []byte) tutti.Buffer {
	w.must(w.device.Copy(to.Slice(0, len(from)), tutti.BufferOf(from)))
	return to.Slice(0, len(from))
}

func (w *world) download(from tutti.Buffer) []byte {
	bytes := make([]byte, from.Len())
	w.must(w.device.Copy(tutti.BufferOf(bytes), from))
	return bytes
}

// latch is a pinned word, by which a test holds its stream up or sees how far it is.
type latch struct {
	*atomic.Uint32
	at gpu.Pointer
}

func (w *world) newLatch() latch {
	page, err := w.driver.Pin(4096)
	w.must(err)
	l := latch{(*atomic.Uint32)(unsafe.Pointer(&page[0])), gpu.Pointer(uintptr(unsafe.Pointer(&page[0])))}
	l.Store(0)
	return l
}

func (w *world) submit(commands ...gpu.Command) { w.must(w.driver.Submit(w.stream, commands)) }

// drain waits until the stream is past all that has been queued.
func (w *world) drain() {
	w.Helper()
	l := w.newLatch()
	w.submit(gpu.Command{Kind: gpu.WriteValue, Dst: l.at, Value: 1})
	w.until("the stream went on", func() bool { return l.Load() == 1 })
}

func (w *world) enqueue(ops ...tutti.Op) *tutti.Request {
	return Enqueue(w.ctx, w.Comm, Stream(w.stream), ops...)
}

func address(b tutti.Buffer) gpu.Pointer { return gpu.AddressOf(viewOf(b)) }
