package call

import "context"

type overlapKey struct{}

// AllowOverlap returns a context whose messages may share buffers with what is written, as NCCL's may.
func AllowOverlap(ctx context.Context) context.Context {
	return context.WithValue(ctx, overlapKey{}, true)
}

// OverlapAllowed reports whether a context is from AllowOverlap.
func OverlapAllowed(ctx context.Context) bool { return ctx.Value(overlapKey{}) != nil }
