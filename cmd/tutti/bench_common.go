package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/launcher"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/spawn"
)

// commonFlags holds the flags that all benchmarks have, and what follows from them.
type commonFlags struct {
	transport  string
	duration   time.Duration
	json       bool
	deviceName string
	device     *cuda.Device     // nil for the host
	values     *settings.Values // set only in a process that is a rank
	place      launcher.Place   // likewise
}

func (c *commonFlags) addTo(cmd *cobra.Command) {
	f := cmd.PersistentFlags()
	f.StringVar(&c.transport, "transport", "", "transports to allow, such as shm or tcp (default all)")
	f.DurationVar(&c.duration, "duration", 200*time.Millisecond, "about how long to time each size")
	f.StringVar(&c.deviceName, "device", "cpu", "where the buffers are: cpu, cuda for a GPU for each rank in turn, or cuda:N")
	f.BoolVar(&c.json, "json", false, "print JSON")
}

func (c *commonFlags) check() error {
	if !regexp.MustCompile(`^(cpu|cuda(:\d{1,4})?)$`).MatchString(c.deviceName) {
		return fmt.Errorf("--device is %q: want cpu, cuda or cuda:N", c.deviceName)
	}
	if c.duration <= 0 {
		return errors.New("--duration must be positive")
	}
	if err := settings.Transport.Check(c.transport); err != nil && c.transport != "" {
		return fmt.Errorf("--transport is %q: %w", c.transport, err)
	}
	return nil
}

func (c *commonFlags) options() []tutti.Option {
	options := []tutti.Option{cuda.WithDevice(c.device)}
	if c.transport != "" {
		options = append(options, tutti.WithTransports(c.transport))
	}
	return options
}

// openDevice opens the GPU that --device asks for. Unless it names one, the ranks of a host take the GPUs in turn.
func (c *commonFlags) openDevice() (err error) {
	kind, number, chosen := strings.Cut(c.deviceName, ":")
	if kind == "cpu" {
		return nil
	}
	ordinal, _ := strconv.Atoi(number)
	if !chosen {
		rank := c.place.LocalRank
		if rank < 0 {
			rank = c.place.Rank
		}
		ordinal = rank % max(cuda.Count(), 1)
	}
	c.device, err = cuda.Open(ordinal, cuda.RequireGPU)
	return err
}

// asRanks calls rank if a launcher has started this process as one of several. Otherwise it starts this command again as
// that many ranks. A launcher of one process, such as the srun of an interactive shell, only says where to run them.
func (c *commonFlags) asRanks(ctx context.Context, ranks int, rank func(context.Context, *tutti.Comm) error) error {
	values, err := settings.Load(nil)
	if err != nil {
		return err
	}
	place, err := values.Place()
	if err != nil {
		return err
	}
	if place.Rank < 0 || place.Size == 1 && values.Rank < 0 {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		command := append([]string{self}, os.Args[1:]...)
		return spawn.Job{Ranks: ranks, Command: command, Stdout: os.Stdout, Stderr: os.Stderr}.Run()
	}
	c.values = values
	c.place = place
	if err := c.openDevice(); err != nil {
		return err
	}
	comm, err := tutti.InitFromEnv(ctx, c.options()...)
	if err != nil {
		return err
	}
	return errors.Join(rank(ctx, comm), comm.Close())
}
