package elastic

import "time"

// maxAdmission bounds the admission timeout, in units of the suspicion time, so at about three minutes. Hundreds of
// processes on two cores need a fraction of that.
const maxAdmission = 64

// admissionTimeout says how long an admission may take: twice as long as the slowest recent change of membership. So
// it doubles with each admission that runs out of time. With a fixed timeout, a group that is large or short of cores
// would turn its newcomers away for ever. Old measurements expire, so that a newcomer that hangs costs no more for
// the ones that hung long before.
type admissionTimeout struct {
	unit    time.Duration // the time after which a silent rank is suspected
	slowest time.Duration
	expires time.Time // when slowest is forgotten
}

// observe records the duration of a Repair, or of a Grow whether or not it succeeded.
func (t *admissionTimeout) observe(began, ended time.Time) {
	if took := ended.Sub(began); took >= t.slowest || ended.After(t.expires) {
		t.slowest = took
		t.expires = ended.Add(maxAdmission * t.unit)
	}
}

// at returns the timeout for an admission that starts at a given time.
func (t *admissionTimeout) at(now time.Time) time.Duration {
	if now.After(t.expires) {
		return 2 * t.unit
	}
	return min(2*max(t.unit, t.slowest), maxAdmission*t.unit)
}
