package verbstest

import "unsafe"

// These types mirror <infiniband/verbs.h>. A tag gives the field's name in C, by which a test checks its offset.
// The structs that the library allocates end in padding, which covers pthread types whose sizes vary by architecture.

type cDevice struct {
	_        [2]uintptr
	nodeType int32 `c:"node_type"`
	_        int32
	name     [64]byte `c:"name"`
	_        [64 + 2*256]byte
}

type cContext struct {
	device      uintptr `c:"device"`
	_           [11]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	reqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [12]uintptr
	postSend    uintptr `c:"ops.post_send"`
	postRecv    uintptr `c:"ops.post_recv"`
	_           [5]uintptr
	commandFD   int32 `c:"cmd_fd"`
	asyncFD     int32 `c:"async_fd"`
	vectors     int32 `c:"num_comp_vectors"`
	_           [8]uintptr
}

type cDeviceAttr struct {
	_                 [10]uint64
	maxMRSize         uint64 `c:"max_mr_size"`
	_                 [5]uint32
	maxQP             int32 `c:"max_qp"`
	maxWR             int32 `c:"max_qp_wr"`
	_                 uint32
	maxSGE            int32 `c:"max_sge"`
	maxReadSGE        int32 `c:"max_sge_rd"`
	maxCQ             int32 `c:"max_cq"`
	maxCQE            int32 `c:"max_cqe"`
	maxMR             int32 `c:"max_mr"`
	maxPD             int32 `c:"max_pd"`
	maxResponderReads int32 `c:"max_qp_rd_atom"`
	_                 [2]int32
	maxInitiatorReads int32 `c:"max_qp_init_rd_atom"`
	_                 [16]int32
	maxPkeys          uint16 `c:"max_pkeys"`
	_                 uint8
	ports             uint8 `c:"phys_port_cnt"`
}

// cPortAttr is the part of struct ibv_port_attr that the exported ibv_query_port fills in.
type cPortAttr struct {
	state      uint32 `c:"state"`
	maxMTU     uint32 `c:"max_mtu"`
	activeMTU  uint32 `c:"active_mtu"`
	gids       int32  `c:"gid_tbl_len"`
	_          uint32
	maxMessage uint32 `c:"max_msg_sz"`
	_          [2]uint32
	pkeys      uint16 `c:"pkey_tbl_len"`
	lid        uint16 `c:"lid"`
	_          [10]uint8
	linkLayer  uint8 `c:"link_layer"`
	flags      uint8 `c:"flags"`
}

type cAsyncEvent struct {
	element uintptr `c:"element"`
	kind    uint32  `c:"event_type"`
}

type cPD struct {
	context uintptr `c:"context"`
	_       uint32
}

type cMR struct {
	context uintptr `c:"context"`
	pd      uintptr `c:"pd"`
	address uintptr `c:"addr"`
	length  uintptr `c:"length"`
	_       uint32
	lkey    uint32 `c:"lkey"`
	rkey    uint32 `c:"rkey"`
}

type cChannel struct {
	context uintptr `c:"context"`
	fd      int32   `c:"fd"`
	_       int32
}

type cCQ struct {
	context uintptr `c:"context"`
	channel uintptr `c:"channel"`
	user    uintptr `c:"cq_context"`
	_       uint32
	entries int32 `c:"cqe"`
	_       [13]uintptr
}

type cQP struct {
	context uintptr `c:"context"`
	user    uintptr `c:"qp_context"`
	pd      uintptr `c:"pd"`
	sendCQ  uintptr `c:"send_cq"`
	recvCQ  uintptr `c:"recv_cq"`
	_       [3]uint32
	number  uint32 `c:"qp_num"`
	state   uint32 `c:"state"`
	kind    uint32 `c:"qp_type"`
	_       [13]uintptr
}

type cQPInitAttr struct {
	user       uintptr `c:"qp_context"`
	sendCQ     uintptr `c:"send_cq"`
	recvCQ     uintptr `c:"recv_cq"`
	srq        uintptr `c:"srq"`
	maxSends   uint32  `c:"cap.max_send_wr"`
	maxRecvs   uint32  `c:"cap.max_recv_wr"`
	maxSendSGE uint32  `c:"cap.max_send_sge"`
	maxRecvSGE uint32  `c:"cap.max_recv_sge"`
	maxInline  uint32  `c:"cap.max_inline_data"`
	kind       uint32  `c:"qp_type"`
	signalAll  int32   `c:"sq_sig_all"`
}

type cAHAttr struct {
	dgid         [16]byte `c:"grh.dgid"`
	_            uint32
	sgidIndex    uint8 `c:"grh.sgid_index"`
	hopLimit     uint8 `c:"grh.hop_limit"`
	trafficClass uint8 `c:"grh.traffic_class"`
	_            uint8
	dlid         uint16 `c:"dlid"`
	serviceLevel uint8  `c:"sl"`
	_            [2]uint8
	global       uint8 `c:"is_global"`
	port         uint8 `c:"port_num"`
}

type cQPAttr struct {
	state          uint32 `c:"qp_state"`
	_              uint32
	mtu            uint32 `c:"path_mtu"`
	_              [2]uint32
	recvPSN        uint32 `c:"rq_psn"`
	sendPSN        uint32 `c:"sq_psn"`
	destination    uint32 `c:"dest_qp_num"`
	access         uint32 `c:"qp_access_flags"`
	_              [5]uint32
	path           cAHAttr `c:"ah_attr"`
	_              cAHAttr
	pkeyIndex      uint16 `c:"pkey_index"`
	_              [4]uint8
	initiatorReads uint8 `c:"max_rd_atomic"`
	responderReads uint8 `c:"max_dest_rd_atomic"`
	rnrTimer       uint8 `c:"min_rnr_timer"`
	port           uint8 `c:"port_num"`
	timeout        uint8 `c:"timeout"`
	retries        uint8 `c:"retry_cnt"`
	rnrRetries     uint8 `c:"rnr_retry"`
	_              [11]uint8
}

type cSGE struct {
	address uintptr `c:"addr"`
	length  uint32  `c:"length"`
	lkey    uint32  `c:"lkey"`
}

type cSendWR struct {
	id        uint64  `c:"wr_id"`
	next      uintptr `c:"next"`
	list      uintptr `c:"sg_list"`
	count     int32   `c:"num_sge"`
	opcode    uint32  `c:"opcode"`
	flags     uint32  `c:"send_flags"`
	immediate uint32  `c:"imm_data"`
	remote    uintptr `c:"wr.rdma.remote_addr"`
	rkey      uint32  `c:"wr.rdma.rkey"`
	_         [9]uint64
}

type cRecvWR struct {
	id    uint64  `c:"wr_id"`
	next  uintptr `c:"next"`
	_     uintptr
	count int32 `c:"num_sge"`
}

type cWC struct {
	id        uint64 `c:"wr_id"`
	status    uint32 `c:"status"`
	opcode    uint32 `c:"opcode"`
	_         uint32
	length    uint32 `c:"byte_len"`
	immediate uint32 `c:"imm_data"`
	qp        uint32 `c:"qp_num"`
	_         uint32
	flags     uint32 `c:"wc_flags"`
	_         [2]uint32
}

// These constants come from the same header, and the same test checks them.
const (
	accessLocalWrite   = 1 << 0
	accessRemoteWrite  = 1 << 1
	accessRemoteRead   = 1 << 2
	accessRemoteAtomic = 1 << 3
	accessRelaxed      = 1 << 20
	accessOptional     = 1<<30 - 1<<20

	maskState          = 1 << 0
	maskCurrentState   = 1 << 1
	maskAccess         = 1 << 3
	maskPkeyIndex      = 1 << 4
	maskPort           = 1 << 5
	maskPath           = 1 << 7
	maskMTU            = 1 << 8
	maskTimeout        = 1 << 9
	maskRetries        = 1 << 10
	maskRNRRetries     = 1 << 11
	maskRecvPSN        = 1 << 12
	maskInitiatorReads = 1 << 13
	maskRNRTimer       = 1 << 15
	maskSendPSN        = 1 << 16
	maskResponderReads = 1 << 17
	maskDestination    = 1 << 20

	stateReset = 0
	stateInit  = 1
	stateRTR   = 2
	stateRTS   = 3
	stateError = 6

	opWrite          = 0
	opWriteImmediate = 1
	opRead           = 4

	sendSignaled  = 1 << 1
	sendSolicited = 1 << 2
	sendInline    = 1 << 3

	completedWrite     = 1
	completedRead      = 2
	completedImmediate = 129
	withImmediate      = 2

	statusSuccess         = 0
	statusLocalProtection = 4
	statusFlushed         = 5
	statusInvalidRequest  = 9
	statusRemoteAccess    = 10
	statusRetryExceeded   = 12
	statusRNRExceeded     = 13

	eventCQError       = 0
	eventQPRequest     = 2
	eventQPAccess      = 3
	eventEstablished   = 4
	eventDeviceFatal   = 8
	eventPortActive    = 9
	eventPortError     = 10
	nodeChannelAdapter = 1

	portDown        = 1
	portActive      = 4
	portGRHRequired = 1
	linkUnspecified = 0
	linkInfiniBand  = 1
	linkEthernet    = 2
	mtu256          = 1
	mtu1024         = 3
	mtu4096         = 5
	typeRC          = 2

	forkDisabled = 0
	forkEnabled  = 1
	forkUnneeded = 2
)

// at turns an address from the caller into a pointer, in a way that the compiler's pointer checks allow.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// bytesAt returns the caller's memory. An adapter knows nothing of Go's objects, so the range may span several.
//
//go:nocheckptr
func bytesAt(address uintptr, length int) []byte { return unsafe.Slice(at[byte](address), length) }
