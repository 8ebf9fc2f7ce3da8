package tcpstore

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// A request is one byte for its operation, and then that operation's arguments. Numbers are in the machine's
// byte order. A string, and a list of them, begins with its length in 64 bits. A reply has no header at all.
type request struct {
	operation operation
	keys      []string
	values    [][]byte // parts of the buffer that was parsed
	number    int64
}

// operation is the type of a request. Its values are those of PyTorch's QueryType.
type operation byte

const (
	opValidate operation = iota
	opSet
	opCompareSet
	opGet
	opAdd
	opCheck
	opWait
	opNumKeys
	opDelete
	opAppend
	opMultiGet
	opMultiSet
	opCancelWait
	opPing
	opQueuePush
	opQueuePop
	opQueueLen
	opListKeys
	opBarrier
)

// hasReply reports whether the client waits for the server after this operation.
func (o operation) hasReply() bool {
	return o != opValidate && o != opSet && o != opMultiSet && o != opAppend && o != opQueuePush
}

// magic is the argument of opValidate, which is the first request on every connection.
const magic = 0x3C85F7CE

const (
	// These are the limits of PyTorch's own server, so that a program which runs with one server runs with the other.
	maxKeySize   = 8 << 10
	maxValueSize = 8 << 20
	maxKeys      = 128 << 10

	// maxMessageSize bounds a request or reply that has many values, which the limits above would let reach 1 TiB.
	maxMessageSize = 1 << 30
)

// errIncomplete means that the rest of a request has yet to arrive.
var errIncomplete = errors.New("the request is incomplete")

// parse returns the request at the start of a buffer, and the bytes after it.
// It allocates only in proportion to what has arrived, whatever sizes the request claims.
func parse(buffer []byte) (request, []byte, error) {
	p := parser{rest: buffer}
	p.operation = operation(p.fixed(1)[0])
	switch p.operation {
	case opNumKeys, opCancelWait, opListKeys:
	case opValidate, opPing:
		p.number = int64(binary.NativeEndian.Uint32(p.fixed(4)))
	case opGet, opDelete, opQueuePop, opQueueLen:
		p.key()
	case opAdd, opBarrier:
		p.key()
		p.number = int64(binary.NativeEndian.Uint64(p.fixed(8)))
	case opSet, opAppend, opQueuePush:
		p.keyAndValue()
	case opCompareSet:
		p.keyAndValue()
		p.value()
	case opCheck, opWait, opMultiGet:
		p.list(p.key)
	case opMultiSet:
		p.list(p.keyAndValue)
	default:
		p.err = fmt.Errorf("request type %d is unknown, and may be from a PyTorch that is newer than this tutti: "+
			"use torchrun, or upgrade tutti", p.operation)
	}
	return p.request, p.rest, p.err
}

// parser fills in a request. After the first error it consumes nothing more.
type parser struct {
	request
	rest []byte
	err  error
}

// take returns the next n bytes, or nil after an error.
func (p *parser) take(n int) []byte {
	if p.err == nil && len(p.rest) < n {
		p.err = errIncomplete
	}
	if p.err != nil {
		return nil
	}
	taken := p.rest[:n:n]
	p.rest = p.rest[n:]
	return taken
}

// fixed returns the n bytes of a number, which are zeros after an error.
func (p *parser) fixed(n int) (number []byte) {
	number = make([]byte, n)
	copy(number, p.take(n))
	return number
}

func (p *parser) length(limit uint64, unit string) int {
	n := binary.NativeEndian.Uint64(p.fixed(8))
	if n > limit {
		p.err = fmt.Errorf("a request claims %d %s, and the limit is %d", n, unit, limit)
		return 0
	}
	return int(n)
}

func (p *parser) key() {
	size := p.length(maxKeySize, "bytes for a key")
	p.keys = append(p.keys, string(p.take(size)))
}

func (p *parser) value() {
	size := p.length(maxValueSize, "bytes for a value")
	p.values = append(p.values, p.take(size))
}

func (p *parser) keyAndValue() {
	p.key()
	p.value()
}

func (p *parser) list(element func()) {
	count := p.length(maxKeys, "keys")
	for i := 0; i < count && p.err == nil; i++ {
		element()
	}
}
