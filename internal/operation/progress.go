package operation

import "context"

// Stage is how far a call that makes a communicator has got. A front end that runs one in the background waits for these.
type Stage int

// The stages. Either may be reported more than once.
const (
	Validated Stage = iota // its arguments are good, and it has had no effect on its parent or its peers
	Placed                 // it has its place among its parent's calls, which takes no wait for a peer
)

// Observer hears of a call's stages. At Validated it may hold the call up, and may end it by returning an error.
type Observer func(Stage) error

type observerKey struct{}

// Observe returns a context whose call reports its stages.
func Observe(ctx context.Context, observer Observer) context.Context {
	return context.WithValue(ctx, observerKey{}, observer)
}

// ReportChecked tells a context's observer, if it has one. The call must return an error that this returns.
func ReportChecked(ctx context.Context) error { return report(ctx, Validated) }

// ReportPlaced tells a context's observer, if it has one.
func ReportPlaced(ctx context.Context) { _ = report(ctx, Placed) }

func report(ctx context.Context, stage Stage) error {
	observer, observed := ctx.Value(observerKey{}).(Observer)
	if !observed {
		return nil
	}
	return observer(stage)
}
