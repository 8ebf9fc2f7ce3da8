package tutti

import "github.com/tutti-ccl/tutti/internal/status"

func init() {
	status.Identity = func(comm any) uint64 { return comm.(*Comm).node.roster[0].Token }
}
