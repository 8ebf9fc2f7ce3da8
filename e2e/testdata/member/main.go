// Command member is a member of an elastic group that counts steps, and that a test steers by signals.
// SIGUSR1 makes it close after its step, SIGTERM ends its context, and SIGUSR2 ends its wait for -gate.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	_ "github.com/tutti-ccl/tutti/etcd"
)

var (
	steps    = flag.Uint64("steps", 1e9, "steps to take")
	least    = flag.Int("min", 0, "MinSize")
	most     = flag.Int("max", 0, "MaxSize")
	gate     = flag.Uint64("gate", 1e9, "the step before which to wait for SIGUSR2")
	fromGate = flag.Bool("hang", false, "from the gate on, never finish saving the state")
)

type counter struct{ steps uint64 }

func (c *counter) MarshalBinary() ([]byte, error) {
	if *fromGate && c.steps >= *gate {
		fmt.Println("saving")
		time.Sleep(time.Hour)
	}
	return strconv.AppendUint(nil, c.steps, 10), nil
}

func (c *counter) UnmarshalBinary(text []byte) (err error) {
	c.steps, err = strconv.ParseUint(string(text), 10, 64)
	return err
}

func main() {
	flag.Parse()
	if err := count(); err != nil {
		log.Fatal(err)
	}
}

func count() error {
	leave, proceed := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(leave, syscall.SIGUSR1)
	signal.Notify(proceed, syscall.SIGUSR2)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	var state counter
	group, err := elastic.Open(ctx, elastic.Config{State: &state, MinSize: *least, MaxSize: *most, OnChange: func(c elastic.Change) {
		fmt.Printf("%d members at step %d\n", len(c.Members), c.Steps)
	}})
	if err != nil {
		return err
	}
	defer group.Close()
	fmt.Printf("door %s\n", group.Door())

	compute := func(ctx context.Context, c *tutti.Comm) error {
		time.Sleep(20 * time.Millisecond)
		return c.Do(ctx, tutti.Barrier())
	}
	apply := func() error {
		if state.steps != group.Steps() {
			return fmt.Errorf("the state has %d of %d steps", state.steps, group.Steps())
		}
		fmt.Printf("applied %d\n", state.steps)
		state.steps++
		return nil
	}
	for group.Steps() < *steps && len(leave) == 0 {
		if group.Steps() == *gate {
			fmt.Println("at the gate")
			<-proceed
		}
		if err := group.Step(ctx, compute, apply); err != nil {
			return err
		}
	}
	fmt.Printf("closing at step %d\n", state.steps)
	return nil
}
