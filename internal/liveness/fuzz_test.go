package liveness

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzFrames(f *testing.F) {
	wiretest.Fuzz(f, &frame{Kind: openFrame, From: 1, To: 2, Number: 3, Payload: []byte("proof")})
}
