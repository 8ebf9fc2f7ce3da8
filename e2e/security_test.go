package e2e

import (
	"bytes"
	"encoding/binary"
	"os"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestACaptureOfATLSJobHoldsNoPayloadAndNoHostName(t *testing.T) {
	need.Program(t, "tcpdump")
	const count = 20_000
	payload, _ := binary.Append(nil, binary.LittleEndian, fill(0, 10)[5:7])
	for setting, visible := range map[string]bool{"TUTTI_TLS=on": false, "TUTTI_TLS=off": true} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			hosts, file := cabledHosts(t), t.TempDir()+"/capture"
			hosts[0].start("tcpdump", "-i", "eth0", "-Z", "root", "-B", "65536", "--immediate-mode", "-U", "-w", file).says("listening on", 1)
			j := job{hosts[0].spawn(1, setting, "TUTTI_HOST_ID=a telling name")[0], hosts[1].spawn(1, setting)[0]}.init()
			j.do(order{Do: "exercise", Count: count})
			var capture []byte
			eventually(t, func() bool {
				capture, _ = os.ReadFile(file)
				return len(capture) > 8*8*count
			}, "the capture is short")
			if bytes.Contains(capture, payload) != visible || bytes.Contains(capture, []byte("a telling name")) != visible {
				t.Errorf("want payload and names to be visible: %v", visible)
			}
		})
	}
}
