package tcpstore

import "encoding/binary"

// These are the replies of one byte: the first two to opCheck, and the others to opWait, opBarrier and opCancelWait.
const (
	allPresent byte = 0
	someAbsent byte = 1

	waitOver      byte = 0
	waitCancelled byte = 1
)

// outbox holds the replies that a client has yet to be sent.
type outbox []byte

func (o *outbox) putByte(b byte) { *o = append(*o, b) }

func (o *outbox) putUint32(n uint32) { *o = binary.NativeEndian.AppendUint32(*o, n) }

func (o *outbox) putInt64(n int64) { *o = binary.NativeEndian.AppendUint64(*o, uint64(n)) }

func (o *outbox) putString(s []byte) {
	o.putInt64(int64(len(s)))
	*o = append(*o, s...)
}
