//go:build guest

package transport_test

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport"
	_ "github.com/tutti-ccl/tutti/rdma"
)

// In the guest of rdma/guest.sh, each end has a device on each of two rails. The other rows run outside it.
func init() {
	row := pairs[0]
	pairs = nil
	for name, devices := range map[string][][]string{"one rail": {{"rxe0a"}, {"rxe0b"}}, "two rails": {{"rxe0a", "rxe1a"}, {"rxe0b", "rxe1b"}}} {
		row.name, row.open = "rdma on "+name, func(t *testing.T) (a, b transport.Conn) { return linkPair(t, devices) }
		pairs = append(pairs, row)
	}
}
