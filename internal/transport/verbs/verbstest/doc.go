// Package verbstest is a strict fake of libibverbs, and of the network between made-up hosts. Only tests import it.
//
// A [Host] stands for the loaded library: [Host.Symbol] finds a function, and [Host.Call] calls it with the C structs
// of <infiniband/verbs.h>. The fake has reliable-connected queue pairs, with RDMA write, write with immediate and read.
// It refuses what a real adapter refuses. Misuse that a real stack would punish obscurely, or only sometimes,
// is recorded as a violation, and fails the test at cleanup.
//
// The package must not import package verbs, because it is the judge of that package's structs and constants.
//
// Each [Fabric] has one goroutine, which executes all work requests. The fabric's mutex guards all the state of its
// hosts and their objects, unless a field says otherwise. Unexported methods expect the caller to hold that mutex.
package verbstest
