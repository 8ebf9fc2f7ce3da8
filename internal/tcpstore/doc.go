// Package tcpstore serves the protocol of PyTorch's TCPStore on loopback, as torchrun's agent does.
// It imports nothing of tutti's. One goroutine owns every connection and all the data, so there are no locks.
//
// Its answers are those of PyTorch's own server, with two exceptions. A compare_set that fails
// ends no one's wait, whereas there it can end a wait for a key that is still absent.
// Gloo's addresses are kept apart by [generations].
package tcpstore
