package verbstest

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestMirrorsMatchTheRealHeader(t *testing.T) {
	need.Program(t, "gcc")
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil {
		need.Skip(t, "the headers of libibverbs")
	}
	var conditions []string
	// The library's own structs may be padded, and the exported ibv_query_port fills in only a prefix.
	relations := map[string]string{"context": "<=", "cq": "<=", "qp": "<=", "port_attr": ">=", "ah_attr": ">="}
	for name, mirror := range map[string]any{
		"device": cDevice{}, "context": cContext{}, "device_attr": cDeviceAttr{}, "port_attr": cPortAttr{},
		"async_event": cAsyncEvent{}, "pd": cPD{}, "mr": cMR{}, "comp_channel": cChannel{}, "cq": cCQ{}, "qp": cQP{},
		"qp_init_attr": cQPInitAttr{}, "ah_attr": cAHAttr{}, "qp_attr": cQPAttr{}, "sge": cSGE{}, "send_wr": cSendWR{},
		"recv_wr": cRecvWR{}, "wc": cWC{},
	} {
		kind, relation := reflect.TypeOf(mirror), relations[name]
		if relation == "" {
			relation = "=="
		}
		conditions = append(conditions, fmt.Sprintf("sizeof(struct ibv_%s) %s %d", name, relation, kind.Size()))
		for field := range kind.Fields() {
			if tag := field.Tag.Get("c"); field.Name != "_" {
				conditions = append(conditions,
					fmt.Sprintf("offsetof(struct ibv_%s, %s) == %d", name, tag, field.Offset),
					fmt.Sprintf("sizeof(((struct ibv_%s *)0)->%s) == %d", name, tag, field.Type.Size()))
			}
		}
	}
	for name, value := range map[string]int{
		"ACCESS_LOCAL_WRITE": accessLocalWrite, "ACCESS_REMOTE_WRITE": accessRemoteWrite, "ACCESS_REMOTE_READ": accessRemoteRead,
		"ACCESS_REMOTE_ATOMIC": accessRemoteAtomic, "ACCESS_RELAXED_ORDERING": accessRelaxed, "ACCESS_OPTIONAL_RANGE": accessOptional,
		"QP_STATE": maskState, "QP_CUR_STATE": maskCurrentState, "QP_ACCESS_FLAGS": maskAccess, "QP_PKEY_INDEX": maskPkeyIndex,
		"QP_PORT": maskPort, "QP_AV": maskPath, "QP_PATH_MTU": maskMTU, "QP_TIMEOUT": maskTimeout, "QP_RETRY_CNT": maskRetries,
		"QP_RNR_RETRY": maskRNRRetries, "QP_RQ_PSN": maskRecvPSN, "QP_MAX_QP_RD_ATOMIC": maskInitiatorReads,
		"QP_MIN_RNR_TIMER": maskRNRTimer, "QP_SQ_PSN": maskSendPSN, "QP_MAX_DEST_RD_ATOMIC": maskResponderReads, "QP_DEST_QPN": maskDestination,
		"QPS_RESET": stateReset, "QPS_INIT": stateInit, "QPS_RTR": stateRTR, "QPS_RTS": stateRTS, "QPS_ERR": stateError, "QPT_RC": typeRC,
		"WR_RDMA_WRITE": opWrite, "WR_RDMA_WRITE_WITH_IMM": opWriteImmediate, "WR_RDMA_READ": opRead,
		"SEND_SIGNALED": sendSignaled, "SEND_SOLICITED": sendSolicited, "SEND_INLINE": sendInline,
		"WC_RDMA_WRITE": completedWrite, "WC_RDMA_READ": completedRead, "WC_RECV_RDMA_WITH_IMM": completedImmediate, "WC_WITH_IMM": withImmediate,
		"WC_SUCCESS": statusSuccess, "WC_LOC_PROT_ERR": statusLocalProtection, "WC_WR_FLUSH_ERR": statusFlushed,
		"WC_REM_INV_REQ_ERR": statusInvalidRequest, "WC_REM_ACCESS_ERR": statusRemoteAccess,
		"WC_RETRY_EXC_ERR": statusRetryExceeded, "WC_RNR_RETRY_EXC_ERR": statusRNRExceeded,
		"EVENT_CQ_ERR": eventCQError, "EVENT_QP_REQ_ERR": eventQPRequest, "EVENT_QP_ACCESS_ERR": eventQPAccess, "EVENT_COMM_EST": eventEstablished,
		"EVENT_DEVICE_FATAL": eventDeviceFatal, "EVENT_PORT_ACTIVE": eventPortActive, "EVENT_PORT_ERR": eventPortError,
		"NODE_CA": nodeChannelAdapter, "PORT_DOWN": portDown, "PORT_ACTIVE": portActive, "QPF_GRH_REQUIRED": portGRHRequired,
		"LINK_LAYER_UNSPECIFIED": linkUnspecified, "LINK_LAYER_INFINIBAND": linkInfiniBand, "LINK_LAYER_ETHERNET": linkEthernet,
		"MTU_256": mtu256, "MTU_1024": mtu1024, "MTU_4096": mtu4096,
		"FORK_DISABLED": forkDisabled, "FORK_ENABLED": forkEnabled, "FORK_UNNEEDED": forkUnneeded,
	} {
		conditions = append(conditions, fmt.Sprintf("IBV_%s == %d", name, value))
	}
	source := "#include <stddef.h>\n#include <infiniband/verbs.h>\n"
	for _, condition := range conditions {
		source += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", condition)
	}
	gcc := exec.Command("gcc", "-fsyntax-only", "-x", "c", "-")
	gcc.Stdin = strings.NewReader(source)
	if output, err := gcc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}
