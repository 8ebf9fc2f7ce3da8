package elastic

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	wiretest.Fuzz(f, &joinReply{Size: 2, Doors: []string{"a:1"}}, new(joinRequest), &memberInfo{Member: Member{Name: "a"}})
}
