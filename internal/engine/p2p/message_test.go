package p2p

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

func TestWhatTravelsInAnRTSFitsTheSmallestRing(t *testing.T) {
	if room := shm.MaxCopied(topo.MaxRanks); room < maxInRTS {
		t.Errorf("a frame has room for %d bytes, and an RTS may carry %d", room, maxInRTS)
	}
}
