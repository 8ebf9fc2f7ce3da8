package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/sys"
)

type benchFlags struct {
	commonFlags
	ranks int
	sizes []string
	typ   string

	shareable, rewrite bool
	quantized          int
}

// variants names the flags that change what is timed.
func (f *benchFlags) variants() (names []string) {
	if f.shareable {
		names = append(names, "shareable")
	}
	if f.rewrite {
		names = append(names, "rewritten")
	}
	if f.quantized != 0 {
		names = append(names, fmt.Sprint(f.quantized, " bits between hosts"))
	}
	return names
}

// report is the output of bench.
type report struct {
	Collective string   `json:"collective"`
	Ranks      int      `json:"ranks"`
	Type       string   `json:"type"`
	Device     string   `json:"device"`
	Variants   []string `json:"variants,omitempty"`
	Results    []result `json:"results"`
}

// result is the measurement of one size. Its two bandwidths are the algbw and busbw of nccl-tests.
type result struct {
	Bytes         int     `json:"bytes"`
	Count         int     `json:"count"`
	Microseconds  float64 `json:"microseconds"`
	AlgorithmGBps float64 `json:"algorithm_gb_per_second"`
	BusGBps       float64 `json:"bus_gb_per_second"`
	Wrong         int     `json:"wrong"`
}

func benchCommand() *cobra.Command {
	var flags benchFlags
	cmd := &cobra.Command{
		Use:   "bench [COLLECTIVE]",
		Short: "Time a collective and check its results",
		Long: `Time a collective and check its results. The default is allreduce; the others are
` + names(collectives) + `.

A size is the largest buffer of one rank. The time is the slowest rank's mean,
with a root that rotates. Calls are out of place, except on the root of a broadcast.
Reductions are sums.

Under "tutti run", or when mpirun, srun or torchrun starts several, this command is one rank,
and rank 0 reports. Otherwise it starts its own ranks.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := "allreduce"
			if len(args) > 0 {
				name = args[0]
			}
			b, err := newBench(name, flags)
			if err != nil {
				return err
			}
			return b.asRanks(cmd.Context(), flags.ranks, func(ctx context.Context, c *tutti.Comm) error {
				return b.runRank(ctx, c, cmd.Flags().Changed("ranks"))
			})
		},
	}
	f := cmd.Flags()
	f.IntVarP(&flags.ranks, "ranks", "n", 2, "number of ranks")
	f.StringSliceVar(&flags.sizes, "sizes", []string{"8", "1K", "32K", "1M", "16M"}, "sizes in bytes")
	f.StringVar(&flags.typ, "type", "float32", "element type: "+names(elementTypes))
	f.BoolVar(&flags.shareable, "shareable", false, "take the buffers from tutti.Alloc, so that the ranks of a host read them in place")
	f.BoolVar(&flags.rewrite, "rewrite", false, "rewrite the source before each call, and leave out what that takes by itself")
	f.IntVar(&flags.quantized, "quantized", 0, "round what crosses hosts to 8 or 4 bits; with --transport tcp, each rank is a host")
	flags.addTo(cmd)
	cmd.AddCommand(transferCommand(&flags.commonFlags))
	return cmd
}

// names lists the keys of a table, for a message.
func names[V any](table map[string]V) string {
	return strings.Join(slices.Sorted(maps.Keys(table)), ", ")
}

// lookUp returns the key and value that a name has in a table. It accepts AllReduce, all_reduce and all-reduce alike.
func lookUp[V any](table map[string]V, what, name string) (string, V, error) {
	key := strings.ToLower(strings.NewReplacer("_", "", "-", "", "/", "", " ", "").Replace(name))
	value, ok := table[key]
	if !ok {
		return "", value, fmt.Errorf("unknown %s %q: want one of %s", what, name, names(table))
	}
	return key, value, nil
}

// bench is one run of the benchmark of a collective.
type bench struct {
	benchFlags
	report     report
	collective collective
	element    elementType
	bytes      []int
	comm       *tutti.Comm
}

func newBench(name string, flags benchFlags) (b *bench, err error) {
	b = &bench{benchFlags: flags}
	if b.report.Collective, b.collective, err = lookUp(collectives, "collective", name); err != nil {
		return nil, err
	}
	if b.report.Type, b.element, err = lookUp(elementTypes, "type", flags.typ); err != nil {
		return nil, err
	}
	for _, text := range flags.sizes {
		size, err := settings.ParseSize(text)
		if err == nil && size > sys.TotalMemory()/2/max(flags.ranks, 1) {
			err = errors.New("two buffers of that size for each rank do not fit in this machine's memory")
		}
		if err != nil {
			return nil, fmt.Errorf("--sizes has %q: %w", text, err)
		}
		b.bytes = append(b.bytes, size)
	}
	if b.collective.source == nil {
		b.bytes = []int{0}
	}
	if len(b.bytes) == 0 {
		return nil, errors.New("--sizes needs a size")
	}
	if flags.quantized != 0 && flags.quantized != 8 && flags.quantized != 4 {
		return nil, fmt.Errorf("--quantized is %d: want 8 or 4", flags.quantized)
	}
	if flags.deviceName != "cpu" && (flags.shareable || flags.rewrite) {
		return nil, errors.New("--shareable and --rewrite are for buffers on the cpu")
	}
	b.report.Variants = flags.variants()
	return b, cmp.Or(flags.check(), checkRanks(flags.ranks))
}

// runRank measures every size as one rank. Rank 0 prints the results.
func (b *bench) runRank(ctx context.Context, c *tutti.Comm, ranksGiven bool) (err error) {
	b.comm = c
	b.report.Ranks = c.Size()
	b.report.Device = "cpu"
	if b.device != nil {
		b.report.Device = b.device.Report().Facts.Device
	}
	if ranksGiven && b.ranks != b.comm.Size() {
		return fmt.Errorf("-n is %d, but the launcher started %d ranks", b.ranks, b.comm.Size())
	}

	prints := b.comm.Rank() == 0
	if prints && !b.json {
		fmt.Printf("# %s, %d ranks, %s, %s\n", b.report.Collective, b.report.Ranks, b.report.Type,
			strings.Join(append([]string{b.report.Device}, b.report.Variants...), ", "))
		fmt.Printf("#%11s %12s %12s %12s %12s %7s\n", "size (B)", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong")
	}
	wrong := 0
	for _, size := range b.bytes {
		r, err := b.measure(ctx, size)
		if err != nil {
			return err
		}
		b.report.Results = append(b.report.Results, r)
		wrong += r.Wrong
		if prints && !b.json {
			fmt.Printf("%12d %12d %12.2f %12.2f %12.2f %7d\n", r.Bytes, r.Count, r.Microseconds, r.AlgorithmGBps, r.BusGBps, r.Wrong)
		}
	}
	if prints && b.json {
		err = json.NewEncoder(os.Stdout).Encode(b.report)
	}
	if prints && wrong > 0 {
		return fmt.Errorf("%d values were wrong", wrong)
	}
	return err
}
