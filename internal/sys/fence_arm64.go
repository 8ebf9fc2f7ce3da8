package sys

// Fence keeps earlier reads before later reads, and earlier writes before later writes.
func Fence()
