package onesided

import (
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	found := &regionRef{address: "127.0.0.1:7", name: "kv", size: 8, layout: Layout{1, 2, 4, 8, 4, 2, 1, "int16"}}
	wiretest.Fuzz(f, &agentInfo{Address: "127.0.0.1:7", Silence: time.Second}, new(proposal),
		&openMessage{Name: "kv", Note: []byte("n")}, &openMessage{Entries: 1, Size: 4, Shape: &blockShape{found.layout, found.layout, 0, 1, 0, 0, 4}},
		new(rma.Descriptor), new(rma.Export), &result{Found: found}, new(textMessage), found)
}
