// Package algo turns a collective and a topology into one rank's plan. It holds the algorithms and the cost model.
//
// The algorithm is chosen in select.go, whose table lists the candidates of each kind of collective. Each algorithm has
// a file of its own, which opens with a description of it. The algorithms add their steps to a builder (builder.go),
// cut messages with the helpers in chunk.go, and state their costs in the terms of cost.go.
//
// # Words
//
// A host is a set of ranks that share a staging buffer, in which each of them has a slot. A rank publishes data by
// writing its slot and raising a flag, and the other ranks of its host await that flag and read the slot. Between hosts,
// data travels as messages on links. A block is one rank's part of a buffer, as in an AllGather. A chunk is the part of
// a message, or of each block, that one round of a plan moves. A local leader is the rank that acts for its host on some
// part of the data.
//
// # Variants
//
// quantized.go has the reductions that round what crosses hosts. zerocopy.go has the plans that read shareable buffers in place.
//
// # Device memory
//
// The same algorithms make the plans for device memory, through a builder that follows other rules (device.go). Three are
// only for devices: broadcast_device.go, pairwise_device.go, and mapped.go for ranks that share one GPU.
//
// # Invariants
//
// Ranks do not negotiate their plans, apart from whether a host's call is zero-copy. Every choice follows from facts that all ranks share (the call, the topology and
// the tuning) and is made in integer arithmetic, so ranks that make the same call always get plans that fit together.
// For the same reason, a change to any plan that another rank can observe needs a new wire.Version.
//
// The tests run every algorithm's plans through a symbolic checker, for 1 to 64 ranks on four layouts of hosts. The
// checker proves that each input counts exactly once, that no step races with another, and that all ranks finish.
//
// # Adding a collective
//
// Describe the kind in operation/kind.go, write its algorithm in a new file, and give it a row in select.go. The checker
// derives the expected result from the kind's buffer roles. If they do not imply it, state it in reference_test.go.
//
// The package does no I/O, starts no goroutine and knows no transport. It imports only the packages that describe
// operations, plans and topologies. A Planner does not change once it is made, so any goroutine may use it.
package algo
