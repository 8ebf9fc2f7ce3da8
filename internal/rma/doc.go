// Package rma is remote memory access: it lets one process read another's registered memory straight into its own.
//
// There are three mechanisms behind one interface, [Domain]:
//
//	memfd.go    host memory from the shareable allocator, which a peer on this host maps and copies from
//	cudaipc.go  device memory, which a peer on this host maps by CUDA IPC and copies with a kernel
//	rdma.go     pinned host memory, which a peer on another host reads with its RDMA adapter
//
// A read goes like this. Both ends register their memory as [Segments]. The source calls Export, and sends the result to the
// destination by its own means. The destination calls Map for a reader, and reads. Before the source releases its
// memory it calls Revoke, and has the destination call Unmap. Export and Map may decline, and a read may fail.
// The caller must then move the data in another way.
//
// There is no remote write. Memory is written only by the process that registered it, so that process can stop all
// writes without a peer's help. To take back a key that a peer's adapter is writing with would break the queue pair
// for all other transfers.
//
// A Domain, its Readers and their Completions belong to one goroutine. Segments do not change once they are registered
// and pinned, and may be used with any number of Domains. The package starts no goroutine, and never waits for a peer's
// process. It imports the transports, gpu and what lies below those, and knows nothing of transfers or communicators.
package rma
