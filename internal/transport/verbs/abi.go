package verbs

import "unsafe"

// These types mirror <infiniband/verbs.h>, as far as this package reads it. Each tag is
// a field's name there, by which a test checks its offset. Pointers that the library
// follows are numbers, and lead only to memory that does not move.

type cContext struct {
	_           [1 + 11]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	reqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [12]uintptr
	postSend    uintptr `c:"ops.post_send"`
	postRecv    uintptr `c:"ops.post_recv"`
	_           [5]uintptr
	_           int32
	asyncFD     int32 `c:"async_fd"`
}

type cAsyncEvent struct {
	element uintptr `c:"element"`
	kind    uint32  `c:"event_type"`
}

type cChannel struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type cRegion struct {
	_    [9]uint32
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

// QueuePair mirrors struct ibv_qp.
type QueuePair struct {
	_      [3]uintptr
	SendCQ uintptr `c:"send_cq"`
	RecvCQ uintptr `c:"recv_cq"`
	_      [3]uint32
	Number uint32 `c:"qp_num"`
}

type cDeviceAttr struct {
	_         [18]uint64
	peerReads int32 `c:"max_qp_rd_atom"`
	_         [2]int32
	reads     int32 `c:"max_qp_init_rd_atom"`
	_         [9]uint64
}

type cPortAttr struct {
	_     [2]uint32
	mtu   uint32 `c:"active_mtu"`
	_     [5]uint32
	pkeys uint16 `c:"pkey_tbl_len"`
	_     [13]uint8
	flags uint8 `c:"flags"`
	_     [20]uint32
}

type cInitAttr struct {
	_         uintptr
	sendCQ    uintptr `c:"send_cq"`
	recvCQ    uintptr `c:"recv_cq"`
	_         uintptr
	sends     uint32 `c:"cap.max_send_wr"`
	recvs     uint32 `c:"cap.max_recv_wr"`
	sendParts uint32 `c:"cap.max_send_sge"`
	recvParts uint32 `c:"cap.max_recv_sge"`
	inline    uint32 `c:"cap.max_inline_data"`
	kind      uint32 `c:"qp_type"`
	_         [2]uint32
}

type cAttr struct {
	state        uint32 `c:"qp_state"`
	_            uint32
	mtu          uint32 `c:"path_mtu"`
	_            [2]uint32
	recvPSN      uint32 `c:"rq_psn"`
	sendPSN      uint32 `c:"sq_psn"`
	peer         uint32 `c:"dest_qp_num"`
	access       uint32 `c:"qp_access_flags"`
	_            [5]uint32
	gid          [16]byte `c:"ah_attr.grh.dgid"`
	_            uint32
	gidIndex     uint8 `c:"ah_attr.grh.sgid_index"`
	hopLimit     uint8 `c:"ah_attr.grh.hop_limit"`
	trafficClass uint8 `c:"ah_attr.grh.traffic_class"`
	_            uint8
	lid          uint16 `c:"ah_attr.dlid"`
	serviceLevel uint8  `c:"ah_attr.sl"`
	_            [2]uint8
	global       uint8 `c:"ah_attr.is_global"`
	pathPort     uint8 `c:"ah_attr.port_num"`
	_            [1 + 32]uint8
	pkeyIndex    uint16 `c:"pkey_index"`
	_            [4]uint8
	reads        uint8 `c:"max_rd_atomic"`
	peerReads    uint8 `c:"max_dest_rd_atomic"`
	notReadyWait uint8 `c:"min_rnr_timer"`
	port         uint8 `c:"port_num"`
	timeout      uint8 `c:"timeout"`
	retries      uint8 `c:"retry_cnt"`
	notReadyTry  uint8 `c:"rnr_retry"`
	_            [11]uint8
}

type cPart struct {
	address uintptr `c:"addr"`
	length  uint32  `c:"length"`
	lkey    uint32  `c:"lkey"`
}

type cSend struct {
	id        uint64  `c:"wr_id"`
	next      uintptr `c:"next"`
	parts     uintptr `c:"sg_list"`
	partCount int32   `c:"num_sge"`
	opcode    uint32  `c:"opcode"`
	flags     uint32  `c:"send_flags"`
	immediate uint32  `c:"imm_data"`
	remote    uint64  `c:"wr.rdma.remote_addr"`
	rkey      uint32  `c:"wr.rdma.rkey"`
	_         [19]uint32
}

type cRecv struct {
	_    uint64
	next uintptr `c:"next"`
	_    [2]uint64
}

// Completion mirrors struct ibv_wc.
type Completion struct {
	id        uint64 `c:"wr_id"`
	Status    uint32 `c:"status"`
	opcode    uint32 `c:"opcode"`
	vendor    uint32 `c:"vendor_err"`
	length    uint32 `c:"byte_len"`
	immediate uint32 `c:"imm_data"`
	QueuePair uint32 `c:"qp_num"`
	_         [4]uint32
}

// Constants of <infiniband/verbs.h>, which the same test checks.
const (
	accessLocalWrite      = 1
	accessRemoteWrite     = 2
	accessRemoteRead      = 4
	accessRelaxedOrdering = 1 << 20
	portNeedsGRH          = 1
	reliableConnected     = 2
	stateInit             = 1
	stateReceiving        = 2
	stateSending          = 3
	maskInit              = 0x39
	maskReceiving         = 0x129181
	maskSending           = 0x12e01
	rdmaWrite             = 0
	writeWithImm          = 1
	rdmaRead              = 4
	flagSignaled          = 2
	flagInline            = 8
	completedRecv         = 128

	eventQueueError       = 0
	eventPairFatal        = 1
	eventPairRequestError = 2
	eventPairAccessError  = 3
	eventDeviceFatal      = 8
	eventPortError        = 10
	eventLIDChange        = 11
)

// at returns a pointer to a structure that the library has allocated.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// statusText says what a completion's status means.
func statusText(status uint32) string {
	if words, known := map[uint32]string{
		1: "a message had the wrong length", 2: "the local queue pair failed, as when its port goes down",
		4: "local memory was not registered", 5: "the queue pair had already failed",
		9: "the peer found the request invalid", 10: "the peer refused access to its memory, or has gone",
		11: "the peer's adapter failed", 12: "the peer did not answer, as when its port or the path is down",
		13: "the peer was never ready to receive",
	}[status]; known {
		return words
	}
	return "the adapter reported an error"
}
