// Package topo describes where the ranks of a communicator are: which of them share memory, which share cores, and which
// transports join them. It also describes where one machine's GPUs and network adapters are.
//
// At the rendezvous each rank contributes a [PeerInfo], and all receive the same [PeerTable]. All that concerns ranks is a
// pure function of that table, so the ranks reach the same [Topology] with no further agreement.
//
// A machine is the ranks that run under one kernel, and so compete for its cores. A host is the ranks that share a staging
// buffer. One machine may have several hosts, such as containers that cannot share memory.
//
// [Hardware] holds a machine's GPUs and adapters, the [Distance] between any two, and which adapters each rank should use.
// Each process reads it for itself, so a choice that all ranks must make alike cannot depend on it directly.
//
// Only [ReadHardware], [Locate] and [VisibleGPUs] do I/O. Values do not change once they are made, so any goroutine may read them.
// The package lies below the planner, and of tutti's packages imports only wire and transport/kind.
package topo
