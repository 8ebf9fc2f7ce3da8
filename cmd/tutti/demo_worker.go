package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
)

const (
	workerName = "demo-worker"
	// pace stands in for a larger model, so that there is time to watch.
	pace = 10 * time.Millisecond

	orderLeave  = "leave"
	orderFinish = "finish"
)

// update is a line from a worker to the demo.
type update struct {
	Worker  string
	At      time.Time
	Step    uint64
	Loss    float64
	Change  *elastic.Change
	Weights []float64 // once training is over
}

func workerCommand() *cobra.Command {
	return &cobra.Command{
		Use: workerName + " NAME", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return work(cmd.Context(), args[0]) },
	}
}

// work trains in an elastic group, until this worker is told to leave or any worker is told to finish.
func work(ctx context.Context, name string) error {
	orders := make(chan string, 1)
	go func() {
		var order string
		_, _ = fmt.Scan(&order)
		orders <- order
	}()
	tell := func(u update) {
		u.Worker = name
		u.At = time.Now()
		_ = json.NewEncoder(os.Stdout).Encode(u) // the demo notices a failure
	}

	m := newModel()
	onChange := func(c elastic.Change) { tell(update{Change: &c}) }
	group, err := elastic.Open(ctx, elastic.Config{State: m, Name: name, OnChange: onChange})
	if err != nil {
		return err
	}
	defer group.Close()
	var g gradient
	var order string
	finish := []uint8{0}
	compute := func(ctx context.Context, c *tutti.Comm) error {
		finish[0] = 0
		if order == orderFinish {
			finish[0] = 1
		}
		g = m.share(group.Steps(), c.Rank(), c.Size())
		return c.Do(ctx, tutti.AllReduce(g[:], g[:], tutti.Sum), tutti.AllReduce(finish, finish, tutti.Or))
	}
	apply := func() error {
		m.descend(&g)
		return nil
	}
	for finish[0] == 0 {
		select {
		case order = <-orders:
			if order != orderFinish {
				return nil
			}
		case <-time.After(pace):
		}
		if err := group.Step(ctx, compute, apply); err != nil {
			return err
		}
		tell(update{Step: group.Steps(), Loss: g[weights]})
	}
	tell(update{Step: group.Steps(), Weights: m.Weights[:]})
	return group.Finish()
}
