package status

// Identity returns a number that is the same on all ranks of a *tutti.Comm, and differs between communicators.
// Package tutti sets it for the C library, which reports that number as NCCL's commHash.
var Identity func(comm any) uint64
