//go:build guest

package transfer_test

import (
	"bytes"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/rdma"
	"github.com/tutti-ccl/tutti/transfer"
)

// In the guest of rdma/guest.sh, the tests run on Soft-RoCE.
func init() {
	paths = []path{{Name: "rdma", Transport: "rdma", Devices: [2][]string{{"rxe0a", "rxe1a"}, {"rxe0b", "rxe1b"}}}}
	large = 4 << 20
}

func TestBlocksAreReadByTheAdapterAndOutliveItsRails(t *testing.T) {
	a, b := paths[0].pair(t, tutti.WithTransports("rdma,tcp"))
	dst, src := a.region("dst", transfer.Private, large), b.region("src", transfer.ReadOnly, large)
	before := tutti.TotalLinkStats().BytesSent // which counts only frames
	must(t, a.Do(bounded(t), transfer.Pull(dst.Region, src.Handle(), dst.all())))
	if sent := tutti.TotalLinkStats().BytesSent - before; sent > 10_000 || !bytes.Equal(dst.bytes, src.bytes) {
		t.Fatalf("the source sent %d bytes itself, or the wrong ones came", sent)
	}
	t.Cleanup(func() {
		for began := time.Now(); time.Since(began) < patience; time.Sleep(10 * time.Millisecond) {
			if ports, _ := rdma.Probe(); len(ports) == 4 { // the other tests need them
				return
			}
		}
	})
	for _, device := range []string{"eth1b", "eth0b"} {
		fill(src.bytes)
		r := a.Start(bounded(t), transfer.Pull(dst.Region, src.Handle(), slices.Repeat([]transfer.Range{dst.all()}, 6)...))
		a.awaitBytes(1 << 20)
		must(t, exec.Command("ip", "link", "set", device, "down").Run())
		t.Cleanup(func() { must(t, exec.Command("ip", "link", "set", device, "up").Run()) })
		must(t, r.Wait(bounded(t)))
		if !bytes.Equal(dst.bytes, src.bytes) {
			t.Fatal("wrong bytes")
		}
		// That pull may have ended before the rail went down. This one finds out, before the next rail goes.
		must(t, a.Do(bounded(t), transfer.Pull(dst.Region, src.Handle(), dst.all())))
	}
	if link := a.Peers()[0]; link.Transport != "tcp" || link.Stats.Failovers < 2 {
		t.Errorf("got %+v", link)
	}
}
