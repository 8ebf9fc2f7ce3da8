package shm

import (
	"errors"
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire"
)

func TestCorruptMarkGivesAnError(t *testing.T) {
	for name, test := range map[string]struct{ position, mark uint64 }{
		"too large":          {0, markFrame | uint64(Loopback().MaxPayload()+1)<<markBits},
		"a short descriptor": {0, markDescriptor},
		"huge":               {0, 1<<64 - 1},
		"endless wrap":       {0, markWrap},
		"overruns a ring":    {maxRing - cellAlign, markFrame | cellAlign<<markBits},
	} {
		c := Loopback()
		c.in.position = test.position
		c.in.cell(test.position).mark.Store(test.mark)
		if header, _ := c.Peek(); header != nil || !errors.Is(c.Err(), errCorrupt) {
			t.Errorf("%s: got %v, %v", name, header, c.Err())
		}
	}
}

func TestEveryPairHasRingsOfItsOwn(t *testing.T) {
	views := onHeap(5)
	for from, view := range views {
		for to := range views {
			view.Conn(to).Send(&wire.Header{Frame: wire.Frame(10*from + to)}, nil)
		}
	}
	for to, view := range views {
		for from := range views {
			if header, _ := view.Conn(from).Peek(); header == nil || header.Frame != wire.Frame(10*from+to) {
				t.Errorf("rank %d got %v from rank %d", to, header, from)
			}
		}
	}
}
