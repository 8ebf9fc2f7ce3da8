package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestStructsAndConstantsMatchTheRealHeader(t *testing.T) {
	need.Program(t, "gcc")
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil {
		need.Skip(t, "the headers of libibverbs")
	}
	source := "#include <stddef.h>\n#include <infiniband/verbs.h>\n"
	assert := func(format string, args ...any) {
		source += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	// Go must leave room for all of what the library fills in or reads, and arrays need the exact size.
	for name, c := range map[string]struct {
		mirror any
		size   string
	}{
		"context": {cContext{}, ">="}, "comp_channel": {cChannel{}, ">="}, "mr": {cRegion{}, ">="}, "qp": {QueuePair{}, ">="},
		"device_attr": {cDeviceAttr{}, "=="}, "port_attr": {cPortAttr{}, "<="}, "qp_init_attr": {cInitAttr{}, "=="}, "qp_attr": {cAttr{}, "=="},
		"sge": {cPart{}, "=="}, "send_wr": {cSend{}, "=="}, "recv_wr": {cRecv{}, "=="}, "wc": {Completion{}, "=="},
		"async_event": {cAsyncEvent{}, "=="},
	} {
		mirror := reflect.TypeOf(c.mirror)
		assert("sizeof(struct ibv_%s) %s %d", name, c.size, mirror.Size())
		for field := range mirror.Fields() {
			if field.Name != "_" {
				assert("offsetof(struct ibv_%s, %s) == %d && sizeof(((struct ibv_%[1]s *)0)->%[2]s) == %[4]d", name, field.Tag.Get("c"), field.Offset, field.Type.Size())
			}
		}
	}
	for expression, value := range map[string]int{
		"IBV_ACCESS_LOCAL_WRITE": accessLocalWrite, "IBV_ACCESS_REMOTE_WRITE": accessRemoteWrite, "IBV_QPT_RC": reliableConnected,
		"IBV_ACCESS_REMOTE_READ": accessRemoteRead, "IBV_WR_RDMA_READ": rdmaRead,
		"IBV_QPS_INIT": stateInit, "IBV_QPS_RTR": stateReceiving, "IBV_QPS_RTS": stateSending, "IBV_WR_RDMA_WRITE_WITH_IMM": writeWithImm,
		"IBV_ACCESS_RELAXED_ORDERING": accessRelaxedOrdering, "IBV_QPF_GRH_REQUIRED": portNeedsGRH, "IBV_WR_RDMA_WRITE": rdmaWrite,
		"IBV_EVENT_CQ_ERR": eventQueueError, "IBV_EVENT_QP_FATAL": eventPairFatal, "IBV_EVENT_QP_REQ_ERR": eventPairRequestError,
		"IBV_EVENT_QP_ACCESS_ERR": eventPairAccessError, "IBV_EVENT_DEVICE_FATAL": eventDeviceFatal,
		"IBV_EVENT_PORT_ERR": eventPortError, "IBV_EVENT_LID_CHANGE": eventLIDChange,
		"IBV_SEND_SIGNALED": flagSignaled, "IBV_SEND_INLINE": flagInline, "IBV_WC_RECV": completedRecv, "IBV_WC_RETRY_EXC_ERR": 12,
		"IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS":                                                            maskInit,
		"IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER": maskReceiving,
		"IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC":                   maskSending,
	} {
		assert("(%s) == %d", expression, value)
	}
	compile := exec.Command("gcc", "-fsyntax-only", "-x", "c", "-")
	compile.Stdin = strings.NewReader(source)
	if output, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}
