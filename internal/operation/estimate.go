package operation

import "time"

// Estimate returns the cost model's time for a valid tutti.Op on a *tutti.Comm.
// Package tutti sets it, so that front ends can ask for what is no part of its API.
var Estimate func(comm, op any) (time.Duration, error)
