package verbs

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	wiretest.Fuzz(f, &offer{Rails: []address{{Name: "rxe0"}}}, new(probeResult), new(transport.RemoteMemory))
}
