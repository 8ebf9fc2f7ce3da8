// Command idle measures what communicators cost while nobody uses them. Each rank makes many, reduces once on each,
// and then does nothing. Rank 0 prints a row of Markdown with the figures of the rank that used the most.
//
//	tutti run -n 4 idle -communicators 1000
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti"
)

var (
	count    = flag.Int("communicators", 1000, "how many communicators to make")
	split    = flag.Bool("split", false, "make them with Split, in place of a new ID for each")
	duration = flag.Duration("time", 20*time.Second, "how long to measure")
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), *duration+10*time.Minute)
	defer cancel()
	world, err := tutti.InitFromEnv(ctx)
	must(err)

	began := time.Now()
	comms := make([]*tutti.Comm, *count)
	for i := range comms {
		comms[i] = create(ctx, world)
		data := make([]float32, 1024)
		must(comms[i].Do(ctx, tutti.AllReduce(data, data, tutti.Sum)))
	}
	each := time.Since(began) / time.Duration(max(*count, 1))

	time.Sleep(2 * time.Second) // for the last acknowledgements and mismatch checks
	before := cpuTime()
	time.Sleep(*duration)
	most := []float64{100 * (cpuTime() - before).Seconds() / duration.Seconds()}
	must(world.Do(ctx, tutti.AllReduce(most, most, tutti.Max)))
	if world.Rank() == 0 {
		fmt.Printf("| %d | %s | %.1f ms | %.2f%% |\n", *count, os.Getenv("TUTTI_TRANSPORT"), 1000*each.Seconds(), most[0])
	}
	for _, c := range append(comms, world) {
		must(c.Close())
	}
}

func create(ctx context.Context, world *tutti.Comm) *tutti.Comm {
	if *split {
		c, err := world.Split(ctx, 0, 0)
		must(err)
		return c
	}
	var id tutti.ID
	var err error
	if world.Rank() == 0 {
		id, err = tutti.NewID()
		must(err)
	}
	must(world.Do(ctx, tutti.Broadcast(id[:], id[:], 0)))
	c, err := tutti.Init(ctx, id, world.Size(), world.Rank())
	must(err)
	return c
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
