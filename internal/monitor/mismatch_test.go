package monitor

import (
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/operation"
)

func TestAnOvertakenMessageDoesNotReplaceANeighboursCalls(t *testing.T) {
	history := []operation.Record{{Seq: 1}, {Seq: 2}, {Seq: 3}}
	var c comparison
	for _, calls := range [][]operation.Record{history[:1], history[2:], nil, history, history[:2], history[2:]} {
		c.keepCalls(calls)
	}
	if !slices.Equal(c.calls, history) {
		t.Errorf("kept %v", c.calls)
	}
}
