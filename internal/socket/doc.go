// Package socket makes and takes authenticated connections. A process has one TCP port, which all its ranks share,
// and each connection names its route, which selects a handler and the secret that the dialer must prove.
//
// The package imports only wire. Everything in it is safe for concurrent use. A Port has a goroutine for each of its
// listeners, and one for each connection, on which the handshake and then the route's handler run.
//
// # Invariants
//
//   - No handler sees a connection that has not proved its route's secret.
//   - Connections that have proved nothing can hold only a bounded number of descriptors, for a bounded time.
//   - Of the connections that one Dial races to several addresses, only one reaches the handler.
package socket
