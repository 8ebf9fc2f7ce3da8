package transfer_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os/exec"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// A server fetches weights from a trainer. They would normally be two processes.
func Example() {
	ctx := context.Background()
	check := func(errs ...error) {
		if err := errors.Join(errs...); err != nil {
			log.Fatal(err)
		}
	}
	trainer, err := transfer.Listen("127.0.0.1:0", tutti.WithSecret("long and random"))
	check(err)
	defer trainer.Close()
	published, err := trainer.Register("weights", tutti.BufferOf([]float32{1, 2, 3}), transfer.ReadOnly)
	check(err)

	server, err := transfer.Listen("127.0.0.1:0", tutti.WithSecret("long and random"))
	check(err)
	defer server.Close()
	weights := make([]float32, 3)
	own, err := server.Register("weights", tutti.BufferOf(weights), transfer.Private)
	check(err)
	check(server.Link(ctx, trainer.Address())...)
	theirs, err := server.Lookup(ctx, trainer.Address(), "weights")
	check(err)
	pull := transfer.Pull(own, theirs, transfer.Range{Size: theirs.Size()})
	fmt.Println(server.Do(ctx, pull), weights)

	published.Revoke()
	fmt.Println(errors.Is(server.Do(ctx, pull), transfer.ErrRevoked))
	// Output:
	// <nil> [1 2 3]
	// true
}

func TestTheExampleServesEveryRequestThoughItsDecoderIsKilled(t *testing.T) {
	if testing.Short() {
		return
	}
	output, err := exec.CommandContext(bounded(t), "go", "run", "../examples/kvcache").CombinedOutput()
	text := string(output)
	if err != nil || strings.Count(text, "all values correct") != 6 || strings.Count(text, "a new decode worker") != 1 {
		t.Fatalf("%v: %s", err, output)
	}
}
