package transfer

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/onesided"
)

// LacksALifeline reports whether some link between hosts would not show its peer's death just now.
func (a *Agent) LacksALifeline() bool {
	return slices.ContainsFunc(a.impl().Peers(), func(p onesided.PeerStatus) bool { return p.LifelineBroken })
}
