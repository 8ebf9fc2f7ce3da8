package reduce

import "time"

// Stores chooses how to write memory that another core is about to read. Where the two share a cache, going through it
// is half as fast again. Where they do not, going past it is twice as fast, since no line has to be taken from the other.
// A hypervisor or the scheduler may change that at any time, so both ways are tried again and again.
//
// Ranks that count the same portions try the same way at the same time, so each sees its effect on reading too.
type Stores struct {
	portion uint
	past    bool // has proved better
	spent   [2]time.Duration
	work    [2]uint64
}

// MinPortion is the least size for which the choice matters.
const MinPortion = 16 << 10

// A trial has this many portions each way, of which the first half only put the memory in that way's state.
const (
	trialPortions = 16
	trialEvery    = 32 * trialPortions
)

// Choose says whether the present portion is to be streamed, and whether the time that it takes is wanted.
func (s *Stores) Choose() (stream, timed bool) {
	if s.portion >= 2*trialPortions {
		return s.past, false
	}
	return s.portion >= trialPortions, s.portion%trialPortions >= trialPortions/2
}

// Spent adds to the time of the present portion. Ways are compared only if their work adds up to the same.
func (s *Stores) Spent(took time.Duration, work uint64) {
	way := s.portion / trialPortions
	s.spent[way], s.work[way] = s.spent[way]+took, s.work[way]+work
}

// Next ends a portion.
func (s *Stores) Next() {
	if s.portion = (s.portion + 1) % trialEvery; s.portion != 2*trialPortions {
		return
	}
	if s.work[0] == s.work[1] {
		s.past = s.spent[1] < s.spent[0]*7/8
	}
	s.spent, s.work = [2]time.Duration{}, [2]uint64{}
}
