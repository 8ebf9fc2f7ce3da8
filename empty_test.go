package tutti_test

import (
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// A rank that only sends runs out of credit, and its messages then go by rendezvous, even those with no bytes.
func TestARankThatRunsAheadWithNothingToSendDoesNotHang(t *testing.T) {
	ctx, g := bounded(t), layout("ab").start(t)
	gather := func(rank int) tutti.Op {
		own := []int8{7}[:1-rank]
		return tutti.GatherV(make([]int8, 1), own, []int{1, 0}, nil, 0)
	}
	must(t, g.each(func(c *tutti.Comm) error { return sum(ctx, c, 1) })...)
	var requests []*tutti.Request
	for range 2 * operation.MaxLead {
		requests = append(requests, g[1].Start(ctx, gather(1)))
	}
	must(t, requests[operation.MaxLead/2].Wait(ctx))
	for _, request := range requests {
		must(t, g[0].Do(ctx, gather(0)), request.Wait(ctx))
	}
}
