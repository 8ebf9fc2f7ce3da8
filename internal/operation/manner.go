package operation

import (
	"context"
	"time"
)

// Manner is how a front end wants Start to behave.
type Manner struct {
	// Overlap lets messages share buffers with what is written, as NCCL's may.
	Overlap bool
	// Attend has the caller do the work itself for that long, which spares one that is about to wait two hand-offs.
	Attend time.Duration
	// OnEnd, if it is set, is called just before operations on host memory end. It must not block.
	OnEnd func(succeeded bool)
}

type mannerKey struct{}

// In returns a context that asks for a manner.
func In(ctx context.Context, m Manner) context.Context { return context.WithValue(ctx, mannerKey{}, m) }

// MannerOf undoes In.
func MannerOf(ctx context.Context) Manner {
	m, _ := ctx.Value(mannerKey{}).(Manner)
	return m
}
