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

// news is a line from a worker to the demo.
type news struct {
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

func work(ctx context.Context, name string) error {
	orders := make(chan string, 1)
	go func() {
		var order string
		_, _ = fmt.Scan(&order)
		orders <- order
	}()
	tell := func(n news) {
		n.Worker, n.At = name, time.Now()
		_ = json.NewEncoder(os.Stdout).Encode(n) // the demo would miss it
	}

	m := newModel()
	group, err := elastic.Open(ctx, elastic.Config{State: m, Name: name, OnChange: func(c elastic.Change) { tell(news{Change: &c}) }})
	if err != nil {
		return err
	}
	defer group.Close()
	var g gradient
	var order string
	finish := []uint8{0}
	compute := func(ctx context.Context, c *tutti.Comm) error {
		if finish[0] = 0; order == orderFinish {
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
		tell(news{Step: group.Steps(), Loss: g[weights]})
	}
	tell(news{Step: group.Steps(), Weights: m.Weights[:]})
	return group.Finish()
}
