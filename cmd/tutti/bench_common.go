package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/launch"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// commonFlags are those of every benchmark.
type commonFlags struct {
	transport string
	duration  time.Duration
	json      bool
}

func (c *commonFlags) addTo(cmd *cobra.Command) {
	f := cmd.PersistentFlags()
	f.StringVar(&c.transport, "transport", "", "transports to allow, such as shm or tcp (default all)")
	f.DurationVar(&c.duration, "duration", 200*time.Millisecond, "about how long to time each size")
	f.BoolVar(&c.json, "json", false, "print JSON")
}

func (c *commonFlags) check() error {
	if c.duration <= 0 {
		return errors.New("--duration must be positive")
	}
	if err := settings.Transport.Check(c.transport); err != nil && c.transport != "" {
		return fmt.Errorf("--transport is %q: %w", c.transport, err)
	}
	return nil
}

func (c *commonFlags) options() []tutti.Option {
	if c.transport == "" {
		return nil
	}
	return []tutti.Option{tutti.WithTransports(c.transport)}
}

// asRanks runs a rank if a launcher has started this process, and otherwise starts that many.
func (c *commonFlags) asRanks(ctx context.Context, ranks int, rank func(context.Context, *tutti.Comm) error) error {
	if os.Getenv(settings.Rank.Variable) == "" {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		return launch.Job{Ranks: ranks, Command: append([]string{self}, os.Args[1:]...), Stdout: os.Stdout, Stderr: os.Stderr}.Run()
	}
	comm, err := tutti.InitFromEnv(ctx, c.options()...)
	if err != nil {
		return err
	}
	return errors.Join(rank(ctx, comm), comm.Close())
}
