package inject

import (
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// bench is a device that only counts its posts, and completes what it is told to.
type bench struct {
	*testing.T
	*device
	posts     int
	completed []uint32 // queue pairs
	pollError int
}

func newBench(t *testing.T) *bench {
	b := &bench{T: t, device: new(device)}
	post := func(*verbs.Frame, *verbs.QueuePair, uintptr, *uintptr) syscall.Errno { b.posts++; return 0 }
	b.operations.Store(&verbs.Operations{PostSend: post, PostRecv: post, Poll: func(_ *verbs.Frame, _ uintptr, into []verbs.Completion) int {
		for i, pair := range b.completed {
			into[i] = verbs.Completion{QueuePair: pair}
		}
		return len(b.completed) + b.pollError
	}})
	t.Cleanup(func() { b.ok(removeFaults(b.device)) })
	return b
}

func (b *bench) ok(errs ...error) {
	b.Helper()
	if err := errors.Join(errs...); err != nil {
		b.Fatal(err)
	}
}

// expectPoll checks the queue pair and the status of each completion.
func (b *bench) expectPoll(cq uintptr, completed []uint32, want ...[2]uint32) {
	b.Helper()
	into, got := make([]verbs.Completion, 8), [][2]uint32(nil)
	b.completed = completed
	for _, c := range into[:b.operations.Load().Poll(nil, cq, into)] {
		got = append(got, [2]uint32{c.QueuePair, c.Status})
	}
	if !slices.Equal(got, want) {
		b.Errorf("got %v, want %v", got, want)
	}
}

func TestInstallAndRemove(t *testing.T) {
	b := newBench(t)
	originals := b.operations.Load()
	for _, err := range []error{
		installFaults(nil), removeFaults(nil), clearFaults(nil, anyPair), armPost(nil, sendPosts, 1, 1), armPoll(nil, 1, pollRule{}),
		armPost(b.device, sendPosts, 1, 1), armPoll(b.device, 1, pollRule{1, 1, false}),
	} {
		if !errors.Is(err, syscall.EINVAL) {
			t.Errorf("got %v for a device that is nil or not installed", err)
		}
	}
	b.ok(clearFaults(b.device, anyPair), installFaults(b.device), installFaults(b.device))
	held := b.operations.Load()
	b.ok(removeFaults(b.device), removeFaults(b.device))
	if held == originals || b.operations.Load() != originals {
		t.Error("the operations were not replaced, or not restored")
	}
	if qp := new(verbs.QueuePair); held.PostSend(nil, qp, 0, nil) != syscall.EFAULT || held.PostRecv(nil, qp, 0, nil) != syscall.EFAULT ||
		held.Poll(nil, 0, nil) >= 0 || b.posts > 0 {
		t.Error("a replacement that outlived Remove did not fail")
	}
	for _, lacking := range []*verbs.Operations{
		nil, {PostRecv: held.PostRecv, Poll: held.Poll}, {PostSend: held.PostSend, Poll: held.Poll},
		{PostSend: held.PostSend, PostRecv: held.PostRecv},
	} {
		b.operations.Store(lacking)
		b.ok(installFaults(b.device))
		if b.operations.Load() != lacking || armPost(b.device, sendPosts, 1, 1) == nil {
			t.Error("a device that lacks an operation was installed")
		}
	}
}

func TestArmedPostsFailBeforeTheDevice(t *testing.T) {
	b := newBench(t)
	b.ok(installFaults(b.device), armPost(b.device, sendPosts, anyPair, syscall.EIO), armPost(b.device, sendPosts, 7, syscall.ENOMEM), armPost(b.device, recvPosts, 8, syscall.EPERM))
	ops, seven, eight := b.operations.Load(), &verbs.QueuePair{Number: 7}, &verbs.QueuePair{Number: 8}
	var bad uintptr
	got := []syscall.Errno{ops.PostSend(nil, seven, 99, &bad), ops.PostSend(nil, eight, 1, nil), ops.PostRecv(nil, eight, 1, nil), ops.PostRecv(nil, seven, 1, &bad)}
	b.ok(armPost(b.device, sendPosts, 7, 0))
	got = append(got, ops.PostSend(nil, seven, 1, nil))
	b.ok(clearFaults(b.device, anyPair))
	got = append(got, ops.PostSend(nil, seven, 1, nil))
	if want := []syscall.Errno{syscall.ENOMEM, syscall.EIO, syscall.EPERM, 0, syscall.EIO, 0}; !slices.Equal(got, want) || bad != 99 || b.posts != 2 {
		t.Errorf("got %v, bad request %d, and %d posts at the device", got, bad, b.posts)
	}
}

func TestArmedPollsRewriteAndMakeUpCompletions(t *testing.T) {
	type c = [2]uint32
	b := newBench(t)
	b.ok(installFaults(b.device), armPoll(b.device, anyPair, pollRule{5, unlimited, false}), armPoll(b.device, 7, pollRule{12, 2, false}))
	b.expectPoll(1, nil)
	b.expectPoll(1, []uint32{7, 8, 7, 7}, c{7, 12}, c{8, 5}, c{7, 12}, c{7, 5})

	b.ok(clearFaults(b.device, anyPair), armPoll(b.device, 7, pollRule{10, 3, true}))
	b.completed, b.pollError = nil, -3
	if b.operations.Load().Poll(nil, 1, make([]verbs.Completion, 1)) != -3 {
		t.Error("a real error did not pass through")
	}
	b.pollError = 0
	b.expectPoll(2, nil, c{7, 10}) // its queues are not known yet
	_ = b.operations.Load().PostRecv(nil, &verbs.QueuePair{Number: 7, SendCQ: 1, RecvCQ: 1}, 0, nil)
	b.expectPoll(2, nil)
	b.expectPoll(1, []uint32{8, 7}, c{8, 0}, c{7, 10})
	b.expectPoll(1, nil, c{7, 10})
	b.expectPoll(1, nil)

	b.ok(armPoll(b.device, anyPair, pollRule{2, 1, true}))
	b.expectPoll(9, nil, c{0, 2})
	b.expectPoll(9, nil)
}
