// Package topo describes where the ranks of a communicator are: which of them share memory, which share cores, and which
// transports join them.
//
// At the rendezvous each rank contributes a [PeerInfo], and all receive the same [PeerTable]. Everything else here is a
// pure function of that table, so the ranks reach the same [Topology] with no further agreement.
//
// A machine is the ranks that run under one kernel, and so compete for its cores. A host is the ranks that share a staging
// buffer. One machine may have several hosts, such as containers that cannot share memory.
//
// The package does no I/O, and its values do not change once they are made, so any goroutine may read them. It lies below
// the planner, and of tutti's packages imports only wire and transport/kind.
package topo
