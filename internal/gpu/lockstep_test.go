package gpu

import "testing"

func TestALaunchPassesAllThatItsKernelReads(t *testing.T) {
	const launch, lockstepHeader = 80, 88 // the bytes of struct Launch, and those of struct Lockstep before its job
	var lockstep Lockstep
	lockstep.Window = 1
	lockstep.SetTemplate([]Task{*CopyTask(1, 2, 3)}, []Pointer{4, 5})
	var argument TaskLaunch
	for _, c := range []struct {
		command Command
		size    int
	}{
		{Command{Kernel: Kernel{Family: BlocksFamily}}, launch},
		{Command{Kernel: Kernel{Family: ScaleFamily}}, launch},
		{Command{Kernel: Kernel{Family: CopyFamily}, Lockstep: &lockstep}, launch + lockstepHeader + 8*(3+5+2)},
		{Command{Kernel: Kernel{Family: CopyFamily}}, launch + 8},
		{Command{Kernel: Kernel{Family: ReduceFamily}}, launch + 8},
	} {
		size := argument.Set(&c.command)
		if inLockstep := argument.Lockstep.Window != 0; size != c.size || inLockstep != (c.command.Lockstep != nil) {
			t.Errorf("%v gets %d bytes, want %d; in lockstep: %v", c.command.Kernel, size, c.size, inLockstep)
		}
	}
}
