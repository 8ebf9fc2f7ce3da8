// Package monitor is the control plane of one rank of one communicator. It runs the agreement protocol of package
// member over the channels of package liveness, and gossips along with it whatever else all ranks must learn:
//
//   - the communicator's first failure (failure.go), which detect.go reports when a neighbour dies or stays silent;
//   - each rank's latest call, for the mismatch check (mismatch.go);
//   - the straggler query, which asks who has not reached a collective (stragglers.go);
//   - what ranks need while they make a child communicator (children.go, exclusion.go).
//
// A Monitor sends no heartbeats, and has no goroutine of its own. It runs when it is called, when package liveness has
// a message or a change for it, and on a timer that is set only while there is work (tick.go). So an idle one costs nothing.
//
// One lock guards all its state, and is never held during a wait. It is taken before the lock of package liveness.
package monitor
