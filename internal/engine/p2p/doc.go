// Package p2p moves messages between one rank and its peers, and matches each message to its receive. Tagged Sends
// and Recvs go through it, and so do the transfers of a collective's plan. It knows nothing of requests or plans. It
// imports transport, wire and operation, and no concrete transport.
//
//	match.go       where a message is matched: the posted and unexpected queues, and wildcards
//	send.go        eager sends, RTS and CTS, and the data that follows a CTS
//	receive.go     reading frames, and choosing where each payload goes
//	credit.go      flow control, and the memory for unexpected messages
//	fast.go        the fast path for a small message in shared memory
//	sockets.go     polling, sweeping and draining the links that are sockets
//
// A message is sent in one of two ways. It is eager, and goes at once in one frame, if the sender has credit for the
// room that it may take in the receiver's memory. Otherwise it goes by rendezvous: the sender sends an RTS (request to
// send), the receiver answers with a CTS (clear to send) when a receive has matched it, and the data follows.
// A small tagged message travels inside its RTS, and its CTS only tells the sender that it has been received.
//
// An [Endpoint] belongs to the progress thread. No method blocks, and none is safe for concurrent use.
//
// The invariants:
//
//   - A receiver can always take the next frame off a link. So a message that nobody wants yet never blocks those behind it.
//     At most it waits for a device to empty a chunk of a pipeline.
//   - Messages from one peer with one tag match in the order sent, and so do all the transfers of collectives.
//   - Of two receives that could match a message, the older one gets it.
//   - After Halt, no link and no buffer is touched.
package p2p
