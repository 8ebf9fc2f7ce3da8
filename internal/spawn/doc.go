// Package spawn starts the ranks of a job on this machine, and sees that none outlives it. It is the launcher behind
// "tutti run". Package launcher is the other side: it tells a rank what its launcher has said.
//
// The ranks and all that they start are in one process group, which a guard process kills when the launcher ends in any
// way (group.go). The goroutine that calls [Job.Run] owns the supervisor (supervise.go). Other goroutines only wait for
// ranks to exit, relay their output (output.go), and serve PyTorch's store (store.go).
//
// The ranks learn of their job from their environment, so the package imports nothing of the runtime.
package spawn
