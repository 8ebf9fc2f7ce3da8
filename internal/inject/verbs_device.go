package inject

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// A layer replaces the operations of a device, so that what it makes fail takes the paths that a real failure would.
// It is armed by queue pair, and knows nothing of rules. Only the rails of a rank that obeys rules go through it.

// device is the operations that such rails use on one adapter: the adapter's own, or a layer's while that is installed.
type device struct {
	operations atomic.Pointer[verbs.Operations]

	mu    sync.Mutex
	rails int // that need the layer; guarded by mu
}

// devices holds a *device for the *verbs.Operations of each adapter.
var devices sync.Map

func deviceOf(originals *verbs.Operations) *device {
	fresh := new(device)
	fresh.operations.Store(originals)
	d, _ := devices.LoadOrStore(originals, fresh)
	return d.(*device)
}

const (
	// anyPair selects every queue pair that has no rule of its own.
	anyPair uint32 = 0
	// unlimited is a budget that never runs out.
	unlimited = -1
)

type postKind int

const (
	sendPosts postKind = iota
	recvPosts
)

// pollRule rewrites the status of completions.
type pollRule struct {
	status uint32
	budget int  // completions, or unlimited
	idle   bool // an empty poll makes one up
}

// layer is the faults that are armed on one device.
type layer struct {
	originals *verbs.Operations

	mu      sync.Mutex
	removed bool
	posts   [2]map[uint32]syscall.Errno
	polls   map[uint32]*pollRule
	queues  map[uint32][2]uintptr // each queue pair's completion queues, once it has posted
}

var installed = struct {
	sync.Mutex
	layers map[*device]*layer
}{layers: make(map[*device]*layer)}

// installFaults puts a layer on a device, and may be repeated. It leaves alone a device that lacks an operation.
func installFaults(d *device) error {
	if d == nil {
		return syscall.EINVAL
	}
	installed.Lock()
	defer installed.Unlock()
	if originals := d.operations.Load(); installed.layers[d] == nil && originals.Complete() {
		l := &layer{
			originals: originals,
			posts:     [2]map[uint32]syscall.Errno{{}, {}},
			polls:     map[uint32]*pollRule{},
			queues:    map[uint32][2]uintptr{},
		}
		installed.layers[d] = l
		d.operations.Store(&verbs.Operations{
			PostSend: l.post(sendPosts, originals.PostSend),
			PostRecv: l.post(recvPosts, originals.PostRecv),
			Poll:     l.poll,
		})
	}
	return nil
}

// removeFaults restores the originals, and may be repeated.
func removeFaults(d *device) error {
	if d == nil {
		return syscall.EINVAL
	}
	installed.Lock()
	defer installed.Unlock()
	if l := installed.layers[d]; l != nil {
		delete(installed.layers, d)
		d.operations.Store(l.originals)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.removed = true
	}
	return nil
}

// useFaults keeps the layer installed while any rail needs it, and returns the device's operations.
func (d *device) useFaults(change int) *verbs.Operations {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.rails += change
	if d.rails > 0 {
		_ = installFaults(d) // fails only for a nil device
	} else {
		_ = removeFaults(d)
	}
	return d.operations.Load()
}

func changeRules(d *device, change func(*layer)) error {
	installed.Lock()
	l := installed.layers[d]
	installed.Unlock()
	if l == nil {
		return syscall.EINVAL
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	change(l)
	return nil
}

// armPost has a queue pair's posts fail. Error number 0 disarms.
func armPost(d *device, kind postKind, pair uint32, errno syscall.Errno) error {
	return changeRules(d, func(l *layer) {
		l.posts[kind][pair] = errno
		if errno == 0 {
			delete(l.posts[kind], pair)
		}
	})
}

// armPoll has a queue pair's completions fail. Status 0, or no budget, disarms.
func armPoll(d *device, pair uint32, rule pollRule) error {
	return changeRules(d, func(l *layer) {
		l.polls[pair] = &rule
		if rule.status == 0 || rule.budget == 0 {
			delete(l.polls, pair)
		}
	})
}

// clearFaults forgets a queue pair, or with anyPair all rules. It does nothing to a device that is not installed.
func clearFaults(d *device, pair uint32) error {
	if d == nil {
		return syscall.EINVAL
	}
	_ = changeRules(d, func(l *layer) {
		meant := func(other uint32) bool { return pair == anyPair || other == pair }
		for _, rules := range l.posts {
			maps.DeleteFunc(rules, func(other uint32, _ syscall.Errno) bool { return meant(other) })
		}
		maps.DeleteFunc(l.polls, func(other uint32, _ *pollRule) bool { return meant(other) })
		delete(l.queues, pair)
	})
	return nil
}

func (l *layer) post(kind postKind, original verbs.PostFunc) verbs.PostFunc {
	return func(f *verbs.Frame, qp *verbs.QueuePair, first uintptr, bad *uintptr) syscall.Errno {
		errno := l.postError(kind, qp)
		if errno == 0 {
			return original(f, qp, first, bad)
		}
		if bad != nil {
			*bad = first
		}
		return errno
	}
}

func (l *layer) postError(kind postKind, qp *verbs.QueuePair) syscall.Errno {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.removed {
		return syscall.EFAULT
	}
	l.queues[qp.Number] = [2]uintptr{qp.SendCQ, qp.RecvCQ}
	if errno, own := l.posts[kind][qp.Number]; own {
		return errno
	}
	return l.posts[kind][anyPair]
}

func (l *layer) poll(f *verbs.Frame, cq uintptr, into []verbs.Completion) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.removed {
		return -int(syscall.EFAULT)
	}
	n := l.originals.Poll(f, cq, into)
	if len(l.polls) == 0 {
		return n
	}
	for i := range n {
		if pair := into[i].QueuePair; l.polls[pair] != nil {
			into[i].Status = l.spend(pair)
		} else if l.polls[anyPair] != nil {
			into[i].Status = l.spend(anyPair)
		}
	}
	if n != 0 || len(into) == 0 {
		return n
	}
	for _, pair := range slices.Backward(slices.Sorted(maps.Keys(l.polls))) { // so that anyPair comes last
		if queues, known := l.queues[pair]; l.polls[pair].idle && (!known || slices.Contains(queues[:], cq)) {
			into[0] = verbs.Completion{QueuePair: pair, Status: l.spend(pair)}
			return 1
		}
	}
	return 0
}

// spend returns the status of a queue pair's rule, and counts one use against its budget.
func (l *layer) spend(pair uint32) (status uint32) {
	rule := l.polls[pair]
	if rule.budget == 1 {
		delete(l.polls, pair)
	} else if rule.budget != unlimited {
		rule.budget--
	}
	return rule.status
}
