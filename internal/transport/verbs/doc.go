// Package verbs carries a link's bytes over RDMA, on reliable-connected queue pairs. It implements transport.Provider.
//
// Each end of a stream has a ring of registered memory that the other end fills by RDMA writes, with the offset of each
// write as its immediate value. So writes may take any rail and arrive in any order, and no adapter touches a caller's
// buffer unless the caller has registered it. Nothing but a ring is ever open to a peer's writes. docs/rdma.md says why.
//
// The package calls libibverbs through function pointers that package rdma loads, so it needs neither cgo nor a dynamic linker.
// It imports wire, memory and the interfaces of package transport.
//
// It has no goroutine. A Stream belongs to the goroutine that negotiates it, and then to whoever holds its link's lock.
// Devices are shared by the whole process, and once open they stay so.
package verbs
