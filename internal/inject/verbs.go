package inject

import (
	"syscall"

	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// Verbs returns the wrapper through which faults strike this rank's RDMA rails, or nil if the rank obeys no rules.
func (s Site) Verbs() verbs.Wrapper {
	if s.Set == nil {
		return nil
	}
	return func(peer, index int, originals *verbs.Operations) (*verbs.Operations, error) {
		if err := s.refusal(kind.RDMA, peer, index); err != nil {
			return nil, err
		}
		r := &rail{site: s, peer: peer, index: index, device: deviceOf(originals)}
		r.inner = r.device.useFaults(+1)
		return &verbs.Operations{PostSend: r.postSend, PostRecv: r.postRecv, Poll: r.inner.Poll, Release: r.release}, nil
	}
}

// rail consults the rules about each batch that one queue pair posts, and arms its device's layer with what strikes.
// The layer is installed for as long as the rail is open, so arming cannot fail.
type rail struct {
	site        Site
	peer, index int
	device      *device
	inner       *verbs.Operations // the layer's
	qp          *verbs.QueuePair  // nil until the first post
}

func (r *rail) consult(fault string) rule.Strike {
	call := rule.Call{Transport: kind.RDMA, Fault: fault, Rank: r.site.Rank, Peer: r.peer, Rail: r.index}
	return r.site.Set.Consult(call, r.site.Log)
}

func (r *rail) postSend(f *verbs.Frame, qp *verbs.QueuePair, first uintptr, bad *uintptr) syscall.Errno {
	if strike := r.consult(rule.Poll); strike.Fault != "" {
		_ = armPoll(r.device, qp.Number, pollRule{status: uint32(strike.Code()), budget: 1, idle: strike.Idle()})
	}
	defer r.armPost(rule.PostSend, sendPosts, qp)()
	return r.inner.PostSend(f, qp, first, bad)
}

func (r *rail) postRecv(f *verbs.Frame, qp *verbs.QueuePair, first uintptr, bad *uintptr) syscall.Errno {
	defer r.armPost(rule.PostRecv, recvPosts, qp)()
	return r.inner.PostRecv(f, qp, first, bad)
}

// armPost counts a post, and has it fail if a rule strikes it.
func (r *rail) armPost(fault string, posts postKind, qp *verbs.QueuePair) (disarm func()) {
	r.qp = qp
	strike := r.consult(fault)
	if strike.Fault == "" {
		return func() {}
	}
	_ = armPost(r.device, posts, qp.Number, syscall.Errno(strike.Code()))
	return func() { _ = armPost(r.device, posts, qp.Number, 0) }
}

// release forgets the queue pair, whose number the adapter may give to another.
func (r *rail) release() {
	if r.qp != nil {
		_ = clearFaults(r.device, r.qp.Number)
	}
	r.device.useFaults(-1)
}
