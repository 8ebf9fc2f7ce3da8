package verbs

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	wiretest.Fuzz(f, &greeting{RingSize: minRing, Ports: []portFacts{{Name: "rxe0"}}},
		&endpoints{make([]endpoint, 1)}, new(outcome), new(transport.RemoteMemory))
}
