// Package inject makes transports obey fault rules. Each fault is a wrapper at a seam, so the data path has no test for one:
//
//	shm.go     transport.Staging, transport.Offers, and a Conn in shared memory
//	link.go    a link's Conn, and its dialing and accepting
//	verbs.go   the operations of an RDMA adapter, which lie below Conn because failover does
//
// A [Site] that has no set of rules installs no wrapper, and returns what it was given.
//
// Package rule decides which calls are struck, and package fault is the public face of both. This package imports
// the transports, and none of them imports it. A wrapper belongs to the goroutine that owns what it wraps.
package inject
