// Package tcpstore serves the protocol of PyTorch's TCPStore on loopback, as torchrun's agent does.
// It imports nothing of tutti's. One goroutine owns every connection and all the data, so there are no locks.
//
// Its answers are those of PyTorch's own server, with two exceptions. A compare_set that leaves a key absent
// does not wake those who wait for that key, and Gloo's addresses are kept apart by [generations].
package tcpstore
