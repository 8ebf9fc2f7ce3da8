package tutti

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/communicator"
)

// Init joins the communicator of size ranks that id stands for, and returns when
// all have. ctx governs only Init. If any rank gives up, dies, or gives a rank
// that is taken or a different size, Init fails on all that have come.
func Init(ctx context.Context, id ID, size, rank int, opts ...Option) (*Comm, error) {
	return asComm(communicator.Init(ctx, bootstrap.ID(id), size, rank, createOptions(opts)))
}

// InitFromEnv is [Init] for a process that a launcher has started: "tutti run", srun, mpirun, torchrun or an
// indexed Job of Kubernetes. Where launchers are nested, the one that started this process counts.
// TUTTI_RANK and TUTTI_SIZE give its place without one, or in spite of one.
//
// If the launcher says that all ranks are on one host, nothing need be set, and only this user's processes can join.
// Otherwise the error says what to set. Rank 0 serves the rendezvous, and the others keep trying
// to reach it until ctx ends. Ranks may call it again, one call at a time, for another communicator.
func InitFromEnv(ctx context.Context, opts ...Option) (*Comm, error) {
	return asComm(communicator.InitFromEnv(ctx, createOptions(opts)))
}

func asComm(c *communicator.Communicator, err error) (*Comm, error) { return (*Comm)(c), public(err) }
