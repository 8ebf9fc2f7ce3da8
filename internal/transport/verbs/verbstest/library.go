package verbstest

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// These tables serve all fabrics, so that any host's Call understands any address. Nothing is ever removed from them.
// Hence no object is collected, no address is used twice, and the use of a destroyed object is always noticed.
var (
	objects    sync.Map // from the address of a C struct to the object that holds it
	hostsByID  sync.Map
	lastHostID atomic.Uintptr
)

// handle is the part that all objects have in common.
type handle struct {
	fabric    *Fabric
	host      *Host
	destroyed bool
	unacked   int // asynchronous events about the object that have been read and not acknowledged
}

type object interface{ base() *handle }

func (h *handle) base() *handle { return h }

// publish makes an object of the host known by an address, and returns that address.
func (h *Host) publish(o object, address uintptr) uintptr {
	o.base().fabric = h.fabric
	o.base().host = h
	objects.Store(address, o)
	return address
}

// lookup returns the object at an address, if it is of the right type. It may have been destroyed.
func lookup[T object](address uintptr) (T, bool) {
	found, _ := objects.Load(address)
	o, ok := found.(T)
	return o, ok
}

// live is like lookup, but records a violation and fails unless the object is the host's and still exists.
func live[T object](h *Host, address uintptr) (T, bool) {
	o, ok := lookup[T](address)
	switch {
	case !ok || o.base().host != h:
		h.fabric.violate("%#x was passed as a %T of host %d, which it is not", address, o, h.index)
	case o.base().destroyed:
		h.fabric.violate("a %T of host %d was used after its destruction", o, h.index)
	default:
		return o, true
	}
	return o, false
}

// convention is the way in which a function reports a failure, besides setting errno.
type convention int

const (
	returnsNull convention = iota
	returnsErrno
	returnsMinusOne
)

// arguments are the integer arguments of a call. Those of a narrower C type may have junk in their upper bits.
type arguments = []uintptr

type body = func(h *Host, args arguments) (uintptr, syscall.Errno)

type function struct {
	name    string
	arity   int
	failure convention
	body    body
}

// method makes a body of a method whose receiver is the first argument. The method gets the other arguments.
func method[T object](m func(T, arguments) (uintptr, syscall.Errno)) body {
	return func(h *Host, args arguments) (uintptr, syscall.Errno) {
		o, ok := live[T](h, args[0])
		if !ok {
			return 0, syscall.EINVAL
		}
		return m(o, args[1:])
	}
}

// The functions in a context's table of operations come first in functions, and have no symbols.
const (
	indexPollCQ = iota
	indexReqNotifyCQ
	indexPostSend
	indexPostRecv
	indexErrno
)

var functions = []function{
	indexPollCQ:      {"poll_cq", 3, returnsMinusOne, method((*completionQueue).poll)},
	indexReqNotifyCQ: {"req_notify_cq", 2, returnsErrno, method((*completionQueue).arm)},
	indexPostSend:    {"post_send", 3, returnsErrno, method((*queuePair).postSend)},
	indexPostRecv:    {"post_recv", 3, returnsErrno, method((*queuePair).postRecv)},
	indexErrno:       {"__errno_location", 0, returnsNull, func(*Host, arguments) (uintptr, syscall.Errno) { return addressOf(errnoCell()), 0 }},

	{"ibv_get_device_list", 1, returnsNull, (*Host).listDevices},
	{"ibv_free_device_list", 1, returnsNull, method((*deviceList).free)},
	{"ibv_get_device_name", 1, returnsNull, method((*device).name)},
	{"ibv_open_device", 1, returnsNull, method((*device).open)},
	{"ibv_close_device", 1, returnsMinusOne, method((*deviceContext).close)},
	{"ibv_query_device", 2, returnsErrno, method((*deviceContext).queryDevice)},
	{"ibv_query_port", 3, returnsErrno, method((*deviceContext).queryPort)},
	{"ibv_get_async_event", 2, returnsMinusOne, method((*deviceContext).getEvent)},
	{"ibv_ack_async_event", 1, returnsNull, (*Host).ackAsyncEvent},
	{"ibv_fork_init", 0, returnsErrno, (*Host).forkInit},
	{"ibv_is_fork_initialized", 0, returnsErrno, (*Host).forkStatus},
	{"ibv_alloc_pd", 1, returnsNull, method((*deviceContext).allocPD)},
	{"ibv_dealloc_pd", 1, returnsErrno, method((*protectionDomain).dealloc)},
	{"ibv_reg_mr", 4, returnsNull, method((*protectionDomain).register)},
	{"ibv_reg_mr_iova2", 5, returnsNull, method((*protectionDomain).registerIOVA)},
	{"ibv_reg_dmabuf_mr", 6, returnsNull, method((*protectionDomain).registerDmabuf)},
	{"ibv_dereg_mr", 1, returnsErrno, method((*memoryRegion).deregister)},
	{"ibv_create_comp_channel", 1, returnsNull, method((*deviceContext).createChannel)},
	{"ibv_destroy_comp_channel", 1, returnsErrno, method((*completionChannel).destroy)},
	{"ibv_get_cq_event", 3, returnsMinusOne, method((*completionChannel).getEvent)},
	{"ibv_ack_cq_events", 2, returnsNull, (*Host).ackCQEvents},
	{"ibv_create_cq", 5, returnsNull, method((*deviceContext).createCQ)},
	{"ibv_destroy_cq", 1, returnsErrno, method((*completionQueue).destroy)},
	{"ibv_create_qp", 2, returnsNull, method((*protectionDomain).createQP)},
	{"ibv_modify_qp", 3, returnsErrno, method((*queuePair).modify)},
	{"ibv_destroy_qp", 1, returnsErrno, method((*queuePair).destroy)},
}

// functionAddress puts the host's ID above the low byte, which holds the function's index.
func (h *Host) functionAddress(index int) uintptr { return h.id<<8 | uintptr(index) }

// Symbol returns the address of a function, as dlsym does.
func (h *Host) Symbol(name string) (uintptr, error) {
	index := slices.IndexFunc(functions, func(f function) bool { return f.name == name })
	if index < indexErrno || slices.Contains(load(h.fabric, &h.hidden), name) {
		return 0, fmt.Errorf("libibverbs.so.1: undefined symbol: %s", name)
	}
	return h.functionAddress(index), nil
}

// Call calls a function. The receiver does not matter: the call goes to the host of the object that is its
// first argument, or else to the host that gave out the function's address.
//
//go:uintptrescapes
func (*Host) Call(address uintptr, args ...uintptr) (result, _, _ uintptr) {
	index := int(address & 0xff)
	found, known := hostsByID.Load(address >> 8)
	if !known || index >= len(functions) {
		panic(fmt.Sprintf("verbstest: there is no function at %#x", address))
	}
	h, f := found.(*Host), &functions[index]
	if len(args) < f.arity {
		panic(fmt.Sprintf("verbstest: %s takes %d arguments, not %d", f.name, f.arity, len(args)))
	}
	if f.arity > 0 {
		first, ok := lookup[object](args[0])
		if ok {
			h = first.base().host
		}
		if cq, ok := first.(*completionQueue); ok && index == indexPollCQ && !cq.worthPolling.Load() {
			if h.fabric.busy.Load() {
				runtime.Gosched() // a real adapter does not compete with its pollers for a CPU
			}
			return 0, 0, 0
		}
	}

	var errno syscall.Errno
	h.fabric.locked(func() { result, errno = f.body(h, args) })
	if errno == 0 {
		return result, 0, 0
	}
	setErrno(errno)
	return [...]uintptr{returnsNull: 0, returnsErrno: uintptr(errno), returnsMinusOne: math.MaxUint32}[f.failure], 0, 0
}

// errnoCells has room for the errno of every thread ID that Linux can assign. It lies outside Go's heap,
// because the race detector does not know that the goroutines which share a thread take turns.
var errnoCells = sync.OnceValue(func() []byte {
	const threadIDs = 1 << 22
	cells, err := unix.Mmap(-1, 0, 4*threadIDs, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		panic(err)
	}
	return cells
})

func errnoCell() *int32 { return at[int32](addressOf(&errnoCells()[4*unix.Gettid()])) }

func setErrno(errno syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	*errnoCell() = int32(errno)
}
