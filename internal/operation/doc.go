// Package operation describes operations, and checks their arguments.
//
// An operation takes three forms on its way down:
//
//   - An [Op] holds the arguments as the caller gave them. Go, C and Python all build this one descriptor.
//   - A [Checked] is an Op whose arguments are valid for one rank. Its [Shape] is all that a plan depends on.
//   - A [Record] holds the arguments that must be equal on all ranks, with the call's number. It travels with
//     the data as the call's signature, and stays in the rank's [History].
//
// What each kind of operation does with its buffers is written once, in the table in kind.go.
// The package does no I/O and starts no goroutine. It may import only elem, memory and reduce.
package operation
