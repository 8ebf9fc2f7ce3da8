package sys

// Fence keeps earlier reads before later reads, and earlier writes before later writes. This processor does so anyway.
func Fence() {}
