// Package wiretest fuzzes the decoding of messages.
package wiretest

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Fuzz decodes any bytes as the type of each example. What decodes must encode to something that decodes to the same.
func Fuzz(f *testing.F, examples ...wire.Message) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, m := range examples {
		f.Add(wire.Encode(m))
		for range 8 {
			damaged := wire.Encode(m)
			damaged[random.IntN(len(damaged))] = byte(random.IntN(256))
			f.Add(damaged)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, m := range examples {
			fresh := func() wire.Message { return reflect.New(reflect.TypeOf(m).Elem()).Interface().(wire.Message) }
			first, second := fresh(), fresh()
			_ = wire.Read(bytes.NewReader(data), fresh())
			if wire.Decode(data, first) != nil {
				continue
			}
			if err := wire.Decode(wire.Encode(first), second); err != nil || !bytes.Equal(wire.Encode(first), wire.Encode(second)) {
				t.Errorf("%T: %+v came back as %+v, with %v", m, first, second, err)
			}
		}
	})
}
