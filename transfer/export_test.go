package transfer

// LacksALifeline reports whether some link between hosts would not show its peer's death just now.
func (a *Agent) LacksALifeline() bool {
	for _, p := range a.linked() {
		d, ok := p.route.(*distant)
		if ok && d.lifeline.broken.Load() {
			return true
		}
	}
	return false
}
