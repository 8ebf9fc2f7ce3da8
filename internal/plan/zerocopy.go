package plan

// A zero-copy plan is a plan for host memory that reads the buffers of the host's other ranks in place, at MappedSrc and MappedDst.
// It never writes them. It starts only once all those ranks have offered their buffers, and its call ends only once all have finished
// their plans. So its steps need not publish or await a source.

// Offer says what a rank must have in shareable memory, for its call to run a zero-copy plan in place of the staged one.
type Offer struct {
	Src, Dst int  // the bytes that count of each buffer, which may be 0
	Declines bool // this rank's call cannot be zero-copy wherever its buffers lie
}
