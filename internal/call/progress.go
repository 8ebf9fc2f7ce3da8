package call

import "context"

// Stage is how far a call that makes a communicator has got. A front end that runs one in the background waits for these.
type Stage int

// The stages. Either may be reported more than once.
const (
	Checked Stage = iota // its arguments are good
	Placed               // it has had its place among its parent's collectives
)

type observerKey struct{}

// Observe returns a context whose call reports its stages.
func Observe(ctx context.Context, observer func(Stage)) context.Context {
	return context.WithValue(ctx, observerKey{}, observer)
}

// Report tells a context's observer, if it has one.
func Report(ctx context.Context, stage Stage) {
	if observer, ok := ctx.Value(observerKey{}).(func(Stage)); ok {
		observer(stage)
	}
}
