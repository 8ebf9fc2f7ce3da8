// Package communicator is the runtime of one rank of a communicator. Package tutti is a thin API over it, and the
// C library, and through that Python, call it directly.
//
// A [Communicator] wires together subsystems that do not know each other. Each has a file here that starts and stops it:
//
//	monitor.go     failure detection and votes
//	engine.go      the progress engine, and what it asks of the planner and the monitor
//	transports.go  shared memory within a host, and links between hosts
//	device.go      device memory
//	status.go      "tutti status", metrics and traces
//
// Every operation enters by [Communicator.Submit]. Every communicator is made by the one sequence in create.go,
// whether the call is Init, Join, Grow, Shrink, Split or Repair, and is taken apart by the one in close.go.
//
// The package may import the internal packages that it wires together, and none of them imports it.
//
// The goroutine that creates a Communicator is the only writer of its wiring, which never changes once the
// communicator has been returned. Connections that peers make before then wait for monitorReady or engineReady.
// All methods are safe for concurrent use. Failure is final: the engine keeps the first notice, and the monitor
// spreads it to every rank.
package communicator
