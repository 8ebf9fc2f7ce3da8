package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// sample has a field of every kind.
type sample struct {
	small  uint8
	flag   bool
	signed int32
	large  uint64
	blob   []byte
	names  []string
	record operation.Record
	next   *sample
}

func (s *sample) Fields(c *Codec) {
	Number(c, &s.small)
	c.Bool(&s.flag)
	Number(c, &s.signed)
	Number(c, &s.large)
	c.Bytes(&s.blob)
	List(c, &s.names, (*Codec).String)
	Record(c, &s.record)
	Optional(c, &s.next)
}

func plain() *sample { return &sample{blob: []byte{}} }

func full() *sample {
	return &sample{
		small: 255, flag: true, signed: math.MinInt32, large: math.MaxUint64, blob: []byte{0, 1, 2}, names: []string{"", "zwölf"}, next: plain(),
		record: operation.Record{Call: operation.Call{Kind: operation.Reduce, Type: 3, Op: 2, Root: -1, Count: 1 << 40}, Seq: 7, Digest: 1 << 63},
	}
}

func framed(body ...[]byte) []byte {
	whole := slices.Concat(body...)
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(whole))), whole...)
}

func TestMessagesRoundTripIntoOneValue(t *testing.T) {
	messages := []*sample{full(), plain(), {blob: bytes.Repeat([]byte("long"), 100_000)}, full()}
	var stream bytes.Buffer
	for _, m := range messages {
		if err := Write(&stream, m); err != nil {
			t.Fatal(err)
		}
	}
	got := new(sample) // nothing of one message may stay for the next
	for i, want := range messages {
		if err := Read(&stream, got); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("message %d came back changed, with error %v", i, err)
		}
	}
	if err := Read(&stream, got); !errors.Is(err, io.EOF) {
		t.Errorf("at the end: got %v, want EOF", err)
	}
}

func TestTruncatedMessageIsAnError(t *testing.T) {
	whole := Append(nil, full())
	for n := 1; n < len(whole); n++ {
		if err := Read(bytes.NewReader(whole[:n]), new(sample)); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("a stream cut at %d: got %v", n, err)
		}
		if err := Read(bytes.NewReader(framed(whole[4:max(n, 4)])), new(sample)); !errors.Is(err, ErrMalformed) {
			t.Errorf("a body cut at %d: got %v", n, err)
		}
	}
}

func TestBadMessageIsRefusedWithoutAllocatingOnItsWord(t *testing.T) {
	body := Append(nil, plain())[4:] // a byte for each field
	with := func(field int, value uint64) []byte {
		return framed(body[:field], binary.AppendUvarint(nil, value), body[field+1:])
	}
	for name, data := range map[string][]byte{
		"length beyond the limit": binary.LittleEndian.AppendUint32(nil, MaxMessage+1),
		"length with no body":     binary.LittleEndian.AppendUint32(nil, MaxMessage),
		"trailing byte":           framed(body, []byte{0}),
		"endless number":          framed(bytes.Repeat([]byte{0xff}, 30)),
		"256 as a uint8":          with(0, 256),
		"2^32+1 as an int32":      with(2, 1<<32+1),
		"huge byte string":        with(4, 1<<30),
		"negative byte string":    with(4, math.MaxUint64),
		"huge list":               with(5, 1<<30),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := Read(bytes.NewReader(data), new(sample))
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; err == nil || allocated > 1<<20 {
			t.Errorf("%s: got %v, after allocating %d bytes", name, err, allocated)
		}
	}
}

func TestRandomInputIsRefusedOrMeansSomething(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		body := Append(nil, full())[4:]
		for range 1 << random.IntN(8) { // from one changed byte to pure noise
			body[random.IntN(len(body))] = byte(random.Uint32() >> random.IntN(32))
		}
		var first, second sample
		if err := Read(bytes.NewReader(framed(body)), &first); errors.Is(err, ErrMalformed) {
			continue
		}
		if err := Read(bytes.NewReader(Append(nil, &first)), &second); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%x was read as %+v, which comes back as %+v, %v", body, first, second, err)
		}
	}
}
