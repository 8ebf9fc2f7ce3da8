// Package shm is how the ranks of one host reach each other: through one shared segment, in which each rank has a region of fixed size.
//
// A region holds the rank's doorbell, its part of the staging buffer that collectives use, and a ring to each other rank
// for messages. The host's first rank makes the segment as a memfd, and passes it to the others over a Unix socket.
// With single copy on, a large message stays in its sender's memory, and the receiver reads it with process_vm_readv.
// A collective on shareable memory needs no copy at all: the ranks offer their buffers, and read each other's through mappings.
//
// The package imports sys, memory, reduce, wire and the interfaces of package transport. It has no goroutine.
// A Conn, a Staging or an Offers belongs to its rank's progress thread. Any goroutine may ring a Doorbell.
//
// # Invariants
//
//   - Every word of the segment but a doorbell has one writer, counters only rise, and no lock is ever held.
//     So a rank that dies or stops can leave the others waiting, but cannot corrupt them.
//   - A rank writes only the segment and its own buffers. So a failed operation can give its buffers back at once.
package shm
