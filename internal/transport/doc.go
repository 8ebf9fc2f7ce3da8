// Package transport defines the interfaces between the engine and whatever moves bytes. Its tests are the conformance suite,
// which every kind of connection passes.
//
// The engine sees a [Conn] for each peer, its host's [Staging] buffer, and its own [Doorbell]. The packages below implement them:
//
//	kind      the table of transports, and sets of them
//	shm       all three, in one host's shared memory
//	tcp       numbered and acknowledged frames, over a socket or a [Stream]
//	link      a Conn between hosts that outlives its connections
//	verbs     a [Provider] of Streams over RDMA
//	network   a rank's links, assembled from its settings; it says how to add a transport
//
// This package imports only wire, memory and kind. It has no state and no goroutine.
package transport
