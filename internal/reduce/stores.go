package reduce

import "time"

// StorePolicy chooses between cached and non-temporal stores for memory that another core is about to read. If the two cores
// share a cache, cached stores are about 1.5 times as fast. If they do not, non-temporal stores are twice as fast, since
// no line has to be taken from the other core. A hypervisor or the scheduler may change which holds at any time, so both
// ways are timed in repeated trials.
//
// The caller writes in portions, such as chunks or frames. Ranks that count the same portions try the same way at the
// same time, so each also sees the effect on its reading. The zero value is ready for use.
type StorePolicy struct {
	portion     uint // counts from the start of the latest trial
	nonTemporal bool // won the latest trial

	// These add up the present trial's timed portions, first with cached stores and then with non-temporal ones.
	spent [2]time.Duration
	work  [2]uint64
}

// MinPortion is the least size of a portion, in bytes, for which the choice matters.
const MinPortion = 16 << 10

const (
	// trialPortions is the number of portions that a trial writes each way. The first half of them are not timed, since
	// they only bring the memory into that way's steady state.
	trialPortions = 16
	// trialEvery is the number of portions from one trial to the next. So only one portion in 32 goes the slower way.
	trialEvery = 32 * trialPortions
)

// Choose says whether to write the present portion with non-temporal stores, and whether to report its time to Spent.
func (s *StorePolicy) Choose() (nonTemporal, timed bool) {
	if s.portion >= 2*trialPortions {
		return s.nonTemporal, false
	}
	return s.portion >= trialPortions, s.portion%trialPortions >= trialPortions/2
}

// Spent adds to the time of the present portion. Work is any measure of what was done in that time. A trial counts only
// if the work of its two ways adds up to the same.
func (s *StorePolicy) Spent(took time.Duration, work uint64) {
	way := s.portion / trialPortions
	s.spent[way] += took
	s.work[way] += work
}

// Next ends the present portion. After the last portion of a trial, it picks the winner.
func (s *StorePolicy) Next() {
	s.portion = (s.portion + 1) % trialEvery
	if s.portion != 2*trialPortions {
		return
	}
	if s.work[0] == s.work[1] {
		s.nonTemporal = s.spent[1] < s.spent[0]*7/8 // non-temporal stores must win clearly
	}
	clear(s.spent[:])
	clear(s.work[:])
}
