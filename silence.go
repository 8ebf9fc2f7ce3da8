package tutti

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// settleSilence returns a rank's settings within its job. A rank that has no silence limit of its own takes the longest
// that another has set. If none has, it takes the default of a repairable job as soon as any rank does.
func settleSilence(own *settings.Values, roster topo.PeerTable) *settings.Values {
	settled := *own
	for rank := range roster {
		card := &roster[rank]
		if card.Repairable {
			settled.AssumeRepairable()
		}
		if card.SilenceIsSet && !own.SilenceIsSet && (!settled.SilenceIsSet || card.Silence > settled.Silence) {
			settled.Silence, settled.SilenceIsSet = card.Silence, true
		}
	}
	return &settled
}

func limitsOf(values *settings.Values) liveness.Limits {
	return liveness.Limits{Suspicion: values.Suspicion(), Silence: values.Silence, Repairable: values.RepairableLimit()}
}

// linkLimit is how long a link may try to connect. It outlasts the silence limit, so that a stopped peer is reported as
// what it is. But while all heartbeats get through, there is no pause or outage to wait for, and the shorter default will do.
func (n *node) linkLimit() time.Duration {
	if short := n.values.RepairableLimit() + n.values.Suspicion(); n.monitor.CalmFor() > short {
		return short
	}
	return n.monitor.SilenceLimit() + n.values.Suspicion()
}

// linkIsSuspicious reports whether a stuck link is worth a warning. Under a short silence limit no rank is ever
// suspected, so a calm says nothing, and the failure comes as soon as a warning would.
func (n *node) linkIsSuspicious(lasted time.Duration) bool {
	suspicion := n.values.Suspicion()
	return n.values.Silence > suspicion && min(lasted, n.monitor.CalmFor()) > 2*suspicion
}
