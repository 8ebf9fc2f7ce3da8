//go:build cgo

package main

import "runtime/cgo"

// heapHeadroom is how much garbage the library may make between two collections, beyond what Go allows by itself.
//
// Go collects when its heap has doubled, and the library's heap is only about 2 MiB. A collection stops the threads that
// are launching collectives, for as long as dozens of launches take. So it should be rare.
const heapHeadroom = 16 << 20

// The handle keeps a ballast that counts as live heap. It is never touched, so it takes addresses and no memory.
func init() { cgo.NewHandle(make([]byte, heapHeadroom)) }
