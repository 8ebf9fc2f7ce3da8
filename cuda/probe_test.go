//go:build !nocuda

package cuda

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

func goodFacts() Facts {
	return Facts{
		Built: true, DriverUsable: true, DevicePresent: true, Capability: MinCapability(),
		KernelsEmbedded: true, Kernels: Kernels{Loaded, Loaded, Loaded, Loaded},
	}
}

func TestTheFirstMatchingRowWins(t *testing.T) {
	rows := []struct {
		spoil func(*Facts)
		want  string
	}{
		{func(f *Facts) { f.Built = false }, "cuda_feature_not_built"},
		{func(f *Facts) { f.DriverUsable = false }, "driver_runtime_failure"},
		{func(f *Facts) { f.DevicePresent = false }, "device_unavailable"},
		{func(f *Facts) { f.Capability = 0 }, "driver_runtime_failure"},
		{func(f *Facts) { f.Capability = MinCapability() - 1 }, "unsupported_hardware"},
		{func(f *Facts) { f.KernelsEmbedded = false }, "cuda_feature_not_built"},
		{func(f *Facts) { f.Kernels.Reduce = Failed }, "kernel_specialization_unavailable"},
		{func(f *Facts) { f.Kernels.Scale = NotTried }, "kernel_specialization_unavailable"},
		{func(f *Facts) { f.Kernels.Copy = "" }, "kernel_specialization_unavailable"},
		{func(f *Facts) { f.Kernels.Blocks = Failed }, "kernel_specialization_unavailable"},
		{func(f *Facts) { f.StreamFailed = true }, "driver_runtime_failure"},
	}
	all := goodFacts()
	if got := Assess(all); got.Backend != "cuda" || got.Fallback != nil {
		t.Errorf("got %+v", got)
	}
	for _, row := range slices.Backward(rows) {
		alone := goodFacts()
		row.spoil(&alone)
		row.spoil(&all)
		for _, facts := range []Facts{alone, all} {
			got := Assess(facts)
			if got.Backend != "cpu" || string(got.Fallback.Reason) != row.want || got.Fallback.Backend != "cpu" || got.Facts != facts {
				t.Errorf("for %+v, got %+v, want %s", facts, got.Fallback, row.want)
			}
		}
	}
}

func TestTheFloorIsTheTargetOfThePTX(t *testing.T) {
	for family := range gpu.Families {
		for _, kernel := range family.Kernels() {
			if text := ptx(family); !bytes.Contains(text, fmt.Appendf(nil, ".target sm_%d\n", MinCapability())) ||
				!bytes.Contains(text, fmt.Appendf(nil, ".b8 %v_param_0[%d]", kernel, argumentSize(family))) {
				t.Errorf("%v has another target, or another argument", kernel)
			}
		}
	}
}

// flawedSystem fails at one step.
type flawedSystem struct {
	*fakeDriver
	system    // for what a probe does not ask
	flaw      string
	abandoned bool
}

func (s *flawedSystem) at(step string) error {
	if s.flaw == step {
		return errors.New(`open lib="/opt/my libs/a.so" failed;HF_TOKEN=t1`)
	}
	return nil
}

func (s *flawedSystem) devices() (int, error) {
	if s.flaw == "none" {
		return 0, nil
	}
	return 1, s.at("init")
}

func (s *flawedSystem) describe(int) (string, int, error) {
	switch s.flaw {
	case "describe":
		return "fake", 0, s.at("describe")
	case "old":
		return "fake", 60, nil
	}
	return "fake", 90, nil
}

func (s *flawedSystem) open(int) (loader, error) {
	s.fail(s.at("stream"))
	return s, s.at("context")
}

func (s *flawedSystem) load(f gpu.Family, _ []byte) error { return s.at(f.String()) }
func (s *flawedSystem) abandon()                          { s.abandoned = true }

func TestTheProbeKeepsWhatItSawAndThePolicyDecides(t *testing.T) {
	for flaw, c := range map[string]struct {
		reason Reason
		holds  func(Facts) bool
	}{
		"":         {"", func(f Facts) bool { return f.Kernels == goodFacts().Kernels }},
		"init":     {DriverRuntimeFailure, func(f Facts) bool { return !f.DriverUsable && f.Kernels.Copy == NotTried }},
		"none":     {DeviceUnavailable, func(f Facts) bool { return f.DriverUsable }},
		"describe": {DriverRuntimeFailure, func(f Facts) bool { return f.DevicePresent && f.Capability == 0 }},
		"old":      {UnsupportedHardware, func(f Facts) bool { return f.Capability == 60 }},
		"context":  {DriverRuntimeFailure, func(f Facts) bool { return !f.DriverUsable && f.DevicePresent }},
		"unbuilt":  {FeatureNotBuilt, func(f Facts) bool { return !f.Built }},
		"no PTX":   {FeatureNotBuilt, func(f Facts) bool { return f.Built && !f.KernelsEmbedded }},
		"scale": {KernelSpecializationUnavailable, func(f Facts) bool {
			return f.Kernels == Kernels{Loaded, Failed, Loaded, Loaded}
		}},
		"stream": {DriverRuntimeFailure, func(f Facts) bool {
			return f.DriverUsable && f.Capability == 90 && f.Kernels == goodFacts().Kernels
		}},
	} {
		flawed := &flawedSystem{fakeDriver: (&fakeMachine{t: t}).process(0), flaw: flaw}
		var s system = flawed
		kernels := ptx
		switch flaw {
		case "unbuilt":
			s = nil
		case "no PTX":
			kernels = func(gpu.Family) []byte { return nil }
		}
		p := gather(s, kernels, 0)
		preferred, err := open(p, PreferGPU)
		required, refusal := open(p, RequireGPU)
		report := preferred.Report()
		text, _ := json.Marshal(report)
		leaks := strings.Contains(string(text), "libs") || strings.Contains(string(text), "t1")
		if err != nil || !c.holds(report.Facts) || leaks || flawed.abandoned != (flaw == "scale" || flaw == "stream") {
			t.Errorf("%s: got %s, %v", flaw, text, err)
		}
		record, _ := errors.AsType[*Error](refusal)
		if c.reason == "" && (refusal != nil || required.gpu == nil) ||
			c.reason != "" && (required != nil || preferred.gpu != nil || record.Reason != c.reason || *record != *report.Fallback) {
			t.Errorf("%s: got %v, want %s", flaw, refusal, c.reason)
		}
	}
	if _, err := Open(0, "maybe"); !errors.Is(err, tutti.ErrInvalidArgument) {
		t.Error("got", err)
	}
}

func TestSanitizeKeepsTheTextAroundWhatItReplaces(t *testing.T) {
	got := Sanitize(`open lib="/opt/my libs/a.so" failed;HF_TOKEN=t1 sm_90`)
	if got != "open lib=<path> failed;HF_TOKEN=<redacted> sm_90" {
		t.Error("got", got)
	}
}

func TestTheCallersContextStaysOnAGPU(t *testing.T) {
	if Count() == 0 {
		t.Skip("needs a GPU")
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	library, _ := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	var create func(context *uintptr, flags uint32, device int32) int32
	var current, pop func(context *uintptr) int32
	purego.RegisterLibFunc(&create, library, "cuCtxCreate_v2")
	purego.RegisterLibFunc(&current, library, "cuCtxGetCurrent")
	purego.RegisterLibFunc(&pop, library, "cuCtxPopCurrent_v2")
	var own, after uintptr
	if code := create(&own, 0, 0); code != 0 {
		t.Fatal("no context:", code)
	}
	defer pop(&after)
	report := Assess(gather(installed, ptx, 0).facts)
	current(&after)
	if after != own || report.Fallback != nil {
		t.Errorf("the context went from %#x to %#x, with %+v", own, after, report)
	}
}

// oneGPU is a system whose GPU a test can fill, or reset.
type oneGPU struct {
	flawedSystem
	opened int
}

func (s *oneGPU) open(int) (loader, error) {
	full := s.isFull.Load()
	s.fakeDriver = s.machine.process(0)
	s.isFull.Store(full)
	s.opened++
	return &flawedSystem{fakeDriver: s.fakeDriver}, nil
}

func (s *oneGPU) holder(at gpu.Pointer) (int, bool) { return 0, at == 1<<40 }

func TestOnlyAProbeThatSucceededIsRemembered(t *testing.T) {
	s := &oneGPU{flawedSystem: flawedSystem{fakeDriver: (&fakeMachine{t: t}).process(0)}}
	before := installed
	installed = s
	clear(usable.probes)
	defer func() {
		installed = before
		clear(usable.probes)
	}()

	s.isFull.Store(true)
	if _, err := Open(0, RequireGPU); err == nil || !strings.Contains(err.Error(), "out of memory") {
		t.Fatal("got", err)
	}
	host, _ := Open(0, PreferGPU)
	at := gpu.Pointer(1 << 40)
	if _, err := Wrap[byte](host, *(*unsafe.Pointer)(unsafe.Pointer(&at)), 1); !errors.Is(err, tutti.ErrInvalidArgument) {
		t.Error("a device pointer was taken for host memory:", err)
	}

	s.isFull.Store(false)
	for resets := range 300 { // more than a process can have GPUs
		s.opened = 0
		first, err := Open(0, RequireGPU)
		second, _ := Open(0, RequireGPU)
		if err != nil || first.gpu != second.gpu || s.opened != 1 {
			t.Fatalf("after %d resets: %v, with %d probes", resets, err, s.opened)
		}
		s.fail(gpu.ErrReset)
	}
}

func argumentSize(family gpu.Family) uintptr {
	if family == gpu.ReduceFamily || family == gpu.CopyFamily {
		return unsafe.Sizeof(gpu.TaskLaunch{})
	}
	return unsafe.Sizeof(gpu.Launch{})
}
