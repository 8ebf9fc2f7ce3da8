// Package verbs carries a link's bytes over RDMA, on reliable-connected queue pairs. It implements transport.Provider.
// docs/rdma.md describes what it does for users, and why.
//
//	library.go, abi.go, operations.go   the calls of libibverbs
//	system.go, device.go, events.go     a machine's adapters, and their life from opening to a reset
//	pin.go, gpudirect.go                memory regions, in host and in device memory
//	ports.go, provider.go, check.go     which ports there are, and which a rank takes
//	pairing.go, negotiate.go            how two ranks find the pairs of ports that work
//	rail.go, connect.go                 one queue pair
//	stream.go, send.go, receive.go      a stream of bytes over rails
//	pool.go                             the slots that a rank's streams share
//	remoteread.go                       one-sided reads
//
// A stream moves bytes in two ways. Small parts are written into a ring at the receiver, which takes half a round trip.
// For a large part the sender writes only an offer, which says where the bytes are, and the receiver fetches them with
// RDMA reads. Both ways are striped over all rails. Registered memory is offered and fetched in place, and any other is copied through a slot.
//
// # Invariants
//
//   - Nothing but a stream's own ring and its table of offers is open to a peer's writes. Whatever else an adapter
//     writes, this end has asked it to, and so can stop by destroying a queue pair.
//   - Data is used only after its completion, never on seeing it in memory. That makes relaxed ordering safe.
//   - A stream can always make progress on its own memory, however many slots the others hold.
//
// The package calls libibverbs through function pointers that package rdma loads, so it needs neither cgo nor a dynamic linker.
// It imports topo, wire, memory and the interfaces of package transport.
//
// A Stream belongs to the goroutine that negotiates it, and then to whoever holds its link's lock.
// Devices are shared by the whole process, and each open one has a goroutine that reads its asynchronous events.
package verbs
