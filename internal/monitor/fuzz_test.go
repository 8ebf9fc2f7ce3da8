package monitor

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	notice := &failure.Notice{Cause: failure.Died, Absent: []int{1}}
	wiretest.Fuzz(f, &message{State: state{Failure: notice}, Calls: make([]operation.Record, 2)})
}
