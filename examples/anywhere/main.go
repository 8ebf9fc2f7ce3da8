// Command anywhere counts with however many processes there are, under any launcher or none:
//
//	srun -n 4 anywhere
//	TUTTI_RENDEZVOUS=file:///tmp/job anywhere -min 3 &   # three times, and then kill and start more
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	_ "github.com/tutti-ccl/tutti/etcd"
	_ "github.com/tutti-ccl/tutti/metrics"
)

// total is the state.
type total struct{ Sum uint64 }

func (t *total) MarshalBinary() ([]byte, error)    { return json.Marshal(t) }
func (t *total) UnmarshalBinary(data []byte) error { return json.Unmarshal(data, t) }

var (
	steps   = flag.Uint64("steps", 100, "steps to take")
	minSize = flag.Int("min", 1, "members without which steps wait")
	pause   = flag.Duration("pause", 10*time.Millisecond, "how long a step computes")
)

func main() {
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatal("it takes only flags")
	}
	err := count(context.Background())
	if errors.Is(err, elastic.ErrJobOver) {
		fmt.Println("the job is over; set TUTTI_JOB to a new name to run it again")
	} else if err != nil {
		log.Fatal(err)
	}
}

func count(ctx context.Context) error {
	var state total
	group, err := elastic.Open(ctx, elastic.Config{State: &state, MinSize: *minSize, OnChange: func(c elastic.Change) {
		fmt.Printf("%d members at step %d\n", len(c.Members), c.Steps)
	}})
	if err != nil {
		return err
	}
	defer group.Close()

	sum := []uint64{0}
	compute := func(ctx context.Context, c *tutti.Comm) error {
		time.Sleep(*pause)
		sum[0] = 0
		for n := 1 + c.Rank(); n <= 100; n += c.Size() {
			sum[0] += uint64(n)
		}
		return c.Do(ctx, tutti.AllReduce(sum, sum, tutti.Sum))
	}
	for group.Steps() < *steps {
		if err := group.Step(ctx, compute, func() error { state.Sum += sum[0]; return nil }); err != nil {
			return err
		}
	}
	fmt.Printf("total %d\n", state.Sum)
	return nil
}
