package verbs

import "syscall"

// Operations are the three verbs that move data. They are the seam at which a [Wrapper] can replace an adapter's behaviour.
// Each device has one Operations of its own, which all its rails share.
type Operations struct {
	PostSend, PostRecv PostFunc

	// Poll is ibv_poll_cq. It returns the number of completions, which is negative after an error.
	Poll func(f *Frame, cq uintptr, into []Completion) int

	// Release, unless it is nil, is called when a rail has done with the operations, before its queue pair is destroyed.
	Release func()
}

// PostFunc posts the list of work requests that begins at first. It returns an error number,
// and then sets bad, unless that is nil, to the first request that it did not take.
type PostFunc func(f *Frame, qp *QueuePair, first uintptr, bad *uintptr) syscall.Errno

// Wrapper stands between a rail and its adapter. It is given the adapter's own operations, and returns those
// that the rail is to use, or an error to do without the rail. Rails are numbered as [Config.Check] lists them.
type Wrapper func(peer, rail int, own *Operations) (*Operations, error)

// Complete reports whether there are all three verbs.
func (o *Operations) Complete() bool {
	return o != nil && o.PostSend != nil && o.PostRecv != nil && o.Poll != nil
}

// Frame holds the arguments of the calls on the data path, which would otherwise be allocated. Each rail has one.
type Frame struct {
	args [3]uintptr
	bad  uintptr
}

func (f *Frame) call(lib *Library, function, a, b, c uintptr) int {
	f.args = [3]uintptr{a, b, c}
	result, _, _ := lib.Call(function, f.args[:]...)
	return int(int32(result))
}

// operationsOf returns the operations in a device context's table.
func operationsOf(lib *Library, c *cContext) *Operations {
	post := func(function uintptr) PostFunc {
		if function == 0 {
			return nil
		}
		return func(f *Frame, qp *QueuePair, first uintptr, bad *uintptr) syscall.Errno {
			result := f.call(lib, function, addressOf(qp), first, addressOf(&f.bad))
			if result != 0 && bad != nil {
				*bad = f.bad
			}
			return syscall.Errno(max(result, -result)) // some providers negate it
		}
	}
	ops := &Operations{PostSend: post(c.postSend), PostRecv: post(c.postRecv)}
	if c.pollCQ != 0 {
		ops.Poll = func(f *Frame, cq uintptr, into []Completion) int {
			return f.call(lib, c.pollCQ, cq, uintptr(len(into)), addressOf(&into[0]))
		}
	}
	return ops
}
