package sys

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAMoveLeavesTheAffinityAsItWas(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		t.Fatal(err)
	}
	here := Core()
	one.Set(here)
	for _, want := range []unix.CPUSet{all, one} {
		if err := unix.SchedSetaffinity(0, &want); err != nil {
			t.Fatal(err)
		}
		LeaveCore()
		for _, core := range []int{0, 1, here, 1 << 20} {
			MoveTo(core)
			var got unix.CPUSet
			if err := unix.SchedGetaffinity(0, &got); err != nil || got != want || !want.IsSet(Core()) {
				t.Errorf("after a move to core %d, the thread is on %d and may use %d cores, want %d: %v",
					core, Core(), got.Count(), want.Count(), err)
			}
		}
	}
	if err := unix.SchedSetaffinity(0, &all); err != nil {
		t.Fatal(err)
	}
}
