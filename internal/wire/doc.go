// Package wire defines what ranks say to each other: frame headers, the encoding of control messages,
// the handshake that opens every connection, and the TLS that may follow it.
//
// It imports only operation and secret. It has no goroutine, and no state but this process's incarnation.
//
// # Invariants
//
//   - Decoding never panics, and takes memory only in proportion to the bytes that have come.
//   - A change to any format here needs a new [Version]. Ranks of different versions refuse each other in the handshake.
package wire
