// Command scale is one of many processes that start, reduce, lose some ranks at once, repair and grow back,
// each within 1,024 descriptors. Rank 1 prints a row of Markdown.
//
//	tutti run --elastic --respawn -n 256 scale UNIX-NANOSECONDS-OF-THE-LAUNCH
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
)

const (
	fatalStep = 3
	notice    = 10 * time.Millisecond // for each rank, so that the victims all know in time when to die
)

type nothing struct{}

func (nothing) MarshalBinary() ([]byte, error) { return nil, nil }
func (nothing) UnmarshalBinary([]byte) error   { return nil }

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1024, Max: 1024}))
	launch, err := strconv.ParseInt(os.Args[len(os.Args)-1], 10, 64)
	must(err)
	size, _ := strconv.Atoi(os.Getenv("TUTTI_SIZE"))
	rank, replacement := strconv.Atoi(os.Getenv("TUTTI_RANK"))
	lost, ctx := min(16, size/4), context.Background()

	var killed, repaired, regrown time.Time
	group, err := elastic.Open(ctx, elastic.Config{State: nothing{}, MinSize: size, OnChange: func(c elastic.Change) {
		if len(c.Members) < size && repaired.IsZero() {
			repaired = time.Now()
		}
	}})
	must(err)
	var started time.Duration
	most := []int{0, 0}
	data := make([]int32, 1<<14)
	for group.Steps() <= fatalStep+1 {
		must(group.Step(ctx, func(ctx context.Context, c *tutti.Comm) error {
			if group.Steps() == fatalStep && replacement == nil && rank%(size/lost) == 0 {
				time.Sleep(time.Until(killed))
				must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
			}
			data[0] = 1
			if err := c.Do(ctx, tutti.AllReduce(data, data, tutti.Sum)); err != nil || int(data[0]) != size {
				return fmt.Errorf("got %d and %w", data[0], err)
			}
			switch group.Steps() {
			case 0:
				started = time.Since(time.Unix(0, launch))
			case fatalStep - 1:
				moment := []int64{time.Now().Add(notice * time.Duration(size)).UnixNano()}
				err := c.Do(ctx, tutti.Broadcast(moment, moment, 0))
				killed = time.Unix(0, moment[0])
				return err
			case fatalStep:
				regrown = time.Now()
			case fatalStep - 2, fatalStep + 1:
				return c.Do(ctx, tutti.AllReduce(most, []int{max(most[0], sockets()), max(most[1], memory())}, tutti.Max))
			}
			return nil
		}, func() error { return nil }))
	}
	if rank == 1 {
		fmt.Printf("| %d | %s | %.2f s | %d | %.2f s | %.2f s | %d | %.1f MiB |\n",
			size, os.Getenv("TUTTI_TRANSPORT"), started.Seconds(), lost,
			repaired.Sub(killed).Seconds(), regrown.Sub(killed).Seconds(), most[0], float64(most[1])/1024)
	}
	must(group.Close())
}

func sockets() (count int) {
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "socket:") {
			count++
		}
	}
	return count
}

// memory returns this process's share of what it has in memory, in KiB.
func memory() (size int) {
	rollup, _ := os.ReadFile("/proc/self/smaps_rollup")
	_, line, _ := strings.Cut(string(rollup), "\nPss:")
	_, _ = fmt.Sscan(line, &size)
	return size
}
