// Command elastic fits a line to noisy points, while one of its workers is killed and replaced. Start it with:
//
//	go build -o /tmp/fit ./examples/elastic
//	go run ./cmd/tutti run -n 4 --elastic --respawn -- /tmp/fit
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"syscall"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
)

// line is the state: a slope and an offset.
type line [2]float64

func (l *line) MarshalBinary() ([]byte, error)    { return json.Marshal(l) }
func (l *line) UnmarshalBinary(data []byte) error { return json.Unmarshal(data, l) }

func main() {
	err := train(context.Background())
	if errors.Is(err, elastic.ErrJobOver) { // this worker came, or woke from a pause, after the others had finished
		fmt.Println(err)
	} else if err != nil {
		log.Fatal(err)
	}
}

func train(ctx context.Context) error {
	var fit line
	group, err := elastic.Open(ctx, elastic.Config{State: &fit, MinSize: 4, OnChange: func(c elastic.Change) {
		fmt.Printf("step %d: %d workers (%d joined, %d left)\n", c.Steps, len(c.Members), len(c.Joined), len(c.Left))
	}})
	if err != nil {
		return err
	}
	defer group.Close()

	const batch = 64
	var gradient [2]float64
	// compute may run again, on another communicator, so it changes nothing that lasts.
	compute := func(ctx context.Context, c *tutti.Comm) error {
		gradient = [2]float64{}
		for sample := c.Rank(); sample < batch; sample += c.Size() {
			random := rand.New(rand.NewPCG(group.Steps(), uint64(sample)))
			x := random.NormFloat64()
			miss := fit[0]*x + fit[1] - (3*x + 2 + random.NormFloat64()/100)
			gradient[0] += miss * x / batch
			gradient[1] += miss / batch
		}
		if group.Steps() == 100 && os.Getenv("TUTTI_RANK") == "0" {
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		return c.Do(ctx, tutti.AllReduce(gradient[:], gradient[:], tutti.Sum))
	}
	apply := func() error {
		fit[0] -= gradient[0] / 20
		fit[1] -= gradient[1] / 20
		return nil
	}

	for group.Steps() < 300 {
		if err := group.Step(ctx, compute, apply); err != nil {
			return err
		}
	}
	fmt.Printf("y = %.2fx + %.2f\n", fit[0], fit[1])
	return nil
}
