package link

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	wiretest.Fuzz(f, &request{Number: 300}, &answer{Granted: true})
}
