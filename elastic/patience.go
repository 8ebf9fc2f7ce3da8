package elastic

import "time"

// longestAdmission is in units of suspicion, so about three minutes. Hundreds of processes on two cores need a fraction of that.
const longestAdmission = 64

// patience says how long an admission may take: twice as long as the slowest recent change of membership. So it doubles
// with each admission that runs out of time, or a group that is large or short of cores would turn its newcomers away
// for ever. It forgets, so that a newcomer that hangs costs no more for the ones that hung long before.
type patience struct {
	unit    time.Duration // the time after which a silent rank is suspected
	slowest time.Duration
	expires time.Time
}

// learn takes note of a Repair, or of a Grow whether or not it succeeded.
func (p *patience) learn(began, ended time.Time) {
	if took := ended.Sub(began); took >= p.slowest || ended.After(p.expires) {
		p.slowest, p.expires = took, ended.Add(longestAdmission*p.unit)
	}
}

func (p *patience) at(now time.Time) time.Duration {
	if now.After(p.expires) {
		return 2 * p.unit
	}
	return min(2*max(p.unit, p.slowest), longestAdmission*p.unit)
}
