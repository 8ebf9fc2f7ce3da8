// Package tcp carries frames over a TCP connection, over TLS on one, or over a faster transport.Stream beside one.
//
// Frames are numbered and acknowledged, and a sender holds each until it is acknowledged: a small one as a copy in the
// replay ring, and a large one in the caller's buffer. So all that the peer may lack can be sent again on another
// connection, which package link does with Suspend and Resume. Acknowledgements ride on other frames where they can.
//
// Each communicator has its own connections, so that one that fails in the middle of a frame cannot disturb another.
//
// The package has no goroutine and no lock. Its system calls never block, and run on the caller's goroutine.
// It imports socket, sys, wire and the interfaces of package transport.
package tcp
