// Package member is the agreement protocol. It decides which ranks of a communicator are silent, dead or gone,
// and what the others agree on. docs/agreement.md explains the protocol and argues that it is safe.
//
// A [Machine] is one rank's part. It has no I/O, clock or goroutine, so the same code runs in a job, where
// package monitor owns it, and under the seeded simulator in this package's tests. The owner must:
//
//   - pass every message to [Machine.Receive], and every change in the contact with a neighbour to [Machine.Observe];
//   - send [Machine.Message] to a neighbour at once when [Machine.Owed] rises, and within a tick after any other change;
//   - send it again if it may have been lost;
//   - revoke the lifelines that [Machine.ToRevoke] yields;
//   - call [Machine.Tick] at every interval while [Machine.NeedsTick] is true.
//
// Messages may be lost, delayed, repeated or reordered, because each one holds all that its sender knows.
//
// # Invariants
//
// A decision is made by Paxos. A quorum is a majority of the ranks that are not known to be gone, which plain
// Paxos does not allow. Two invariants make it safe, and death.go keeps them.
//
//  1. A rank that is taken for gone takes no further step.
//  2. Whoever takes a rank for gone knows every promise and acceptance that the rank has made.
//
// Neither depends on time. The silence limit decides only how long ranks wait for each other.
package member
