// Package sys wraps the facilities of Linux and of the processor that Go's standard library leaves out: futexes, eventfds,
// memfds, CPU affinity, cgroup quotas and a few socket calls.
//
// The package decides no policy, starts no goroutine and imports nothing of tutti's. Any goroutine may call any function.
// Where a function returns no error, its system call either cannot fail or is only a hint.
package sys
