// Package elastic runs a loop of steps on a group whose members die, join and leave.
//
// Every member holds a copy of some state. A step has two parts: compute, which
// may communicate but leaves the state alone, and apply, which changes it and runs
// only once all members have agreed that compute succeeded. So a step commits on
// every survivor or on none, without a snapshot, and one that fails is computed
// again by the repaired group.
//
// Each member listens for join requests at an address, its door. A newcomer sends its request to
// any door, is assigned a rank between two steps, and gets the state from the members.
package elastic

// The package is built on tutti's public communicator: Agree commits a step, Repair drops the members
// that have failed, and Grow and Join add newcomers.
//
//	elastic.go       Open, Config and Group
//	step.go          the loop that commits or retries a step, and repairs the communicator
//	statesync.go     state sync: on each new communicator, the members that lack the state get it
//	late.go          the watch for members that are alive but late
//	messages.go      the join request and its replies
//	door.go          a member's side of a join request: the wait list
//	admit.go         the poll before each step, and rank assignment
//	join.go          a newcomer's search for its group, and founding one
//	joinrequest.go   a newcomer's side of a join request
//	leave.go         leaving, and handing the state to a spare
//	registration.go  a process's record in the directory (files or etcd)
//	discover.go      reading the directory, and electing a founder
//	splitbrain.go    what happens if one job has two groups
//
// The goroutine that calls Open, Step and Close owns the Group, and makes all calls on the communicator.
// Beside it, the door has a goroutine for each newcomer that waits, and the registration has one, the refresher,
// that maintains the record. Those share only what the locks of door, registration and splitBrain guard,
// and one atomic count of steps. The watch for late members has a goroutine too, which may shut the door and abort the communicator.
//
// Invariants:
//   - compute runs only on a communicator all of whose ranks have the current state.
//   - A member that lacks the state takes no part in a Repair, so newcomers cannot evict its last holder.
//   - A process that has been in touch with a group never founds another.
