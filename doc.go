// Package tutti does collective communication between processes, over shared
// memory and TCP, and with package rdma over InfiniBand and RoCE. Package
// cuda adds device memory.
//
// Each process is a rank of a communicator, a [Comm]. Operations are values:
// build one with [AllReduce], [Send] or their like, and run it with [Comm.Do]
// or [Comm.Start].
//
//	c, err := tutti.InitFromEnv(ctx)
//	...
//	defer c.Close()
//	err = c.Do(ctx, tutti.AllReduce(mean, grad, tutti.Avg))
//
// No call hangs in silence. A peer that is dead, or stopped for longer than the
// limit of [WithSilenceLimit], is a [*PeerError], a passed deadline
// is a [*WaitError] that lists who was missing, and calls that differ
// between ranks are [ErrMismatch]. Any of these fails the communicator on every
// rank. Once an operation has ended, however it ended, its buffers are the
// caller's again.
//
// After a failure, [Comm.Agree] gives the survivors one outcome and [Comm.Repair]
// a working communicator. [Comm.Grow], [Comm.Shrink] and [Comm.Split] change a
// group on purpose. Package elastic puts these together as a loop of steps.
package tutti
