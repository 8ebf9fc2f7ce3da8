package operation

// Ended reports, without waiting, whether the channel that a call closes at its end is closed.
func Ended(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
