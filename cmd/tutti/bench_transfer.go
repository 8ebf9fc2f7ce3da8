package main

import (
	"bytes"
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/launcher"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/transfer"
)

// transferBench is one run of the benchmark of a transfer.
type transferBench struct {
	block           string
	shareable, push bool
	common          *commonFlags
	report          transferReport
}

// transferReport is the output of bench transfer.
type transferReport struct {
	Block          int     `json:"block"`
	Blocks         int     `json:"blocks"`
	InFlight       int     `json:"in_flight"`
	Direction      string  `json:"direction"`
	Memory         string  `json:"memory"`
	Transport      string  `json:"transport"`
	Microseconds   float64 `json:"microseconds"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	Wrong          int     `json:"wrong"` // blocks
}

func transferCommand(common *commonFlags) *cobra.Command {
	b := &transferBench{common: common}
	cmd := &cobra.Command{
		Use:   "transfer",
		Short: "Time a transfer of shuffled blocks between two processes, and check it",
		Long: `Time a transfer of shuffled blocks between two processes, and check it.

Under a launcher of several processes this command is one of two ranks. Otherwise it starts both.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := b.check(); err != nil {
				return err
			}
			return common.asRanks(cmd.Context(), 2, b.run)
		},
	}
	f := cmd.Flags()
	f.StringVar(&b.block, "block", "16K", "bytes in a block")
	f.IntVar(&b.report.Blocks, "blocks", 16384, "number of blocks")
	f.IntVar(&b.report.InFlight, "in-flight", 1, "transfers to keep under way at once")
	f.BoolVar(&b.shareable, "shareable", false, "use shareable memory, and not Go's heap")
	f.BoolVar(&b.push, "push", false, "push, and do not pull")
	return cmd
}

func (b *transferBench) check() (err error) {
	r := &b.report
	r.Block, err = settings.ParseSize(b.block)
	switch {
	case err != nil:
		return fmt.Errorf("--block is %q: %w", b.block, err)
	case r.Block < 1 || r.Blocks < 1 || r.Blocks > transfer.MaxPieces:
		return fmt.Errorf("--block must be positive, and --blocks from 1 to %d", transfer.MaxPieces)
	case r.InFlight < 1 || r.InFlight > 1024:
		return errors.New("--in-flight must be from 1 to 1024")
	case b.shareable && b.common.deviceName != "cpu":
		return errors.New("--shareable is for host memory")
	case r.Block > sys.TotalMemory()/2/r.Blocks:
		return errors.New("two caches of that size do not fit in this machine's memory")
	}
	r.Direction = "pull"
	if b.push {
		r.Direction = "push"
	}
	r.Memory = "ordinary"
	if b.shareable {
		r.Memory = "shareable"
	}
	if b.common.deviceName != "cpu" {
		r.Memory = "device"
	}
	return b.common.check()
}

// run is one of the two ranks. Rank 0 has the destination.
func (b *transferBench) run(ctx context.Context, c *tutti.Comm) (err error) {
	if c.Size() != 2 {
		return fmt.Errorf("a transfer needs 2 ranks, and the launcher started %d", c.Size())
	}
	r := &b.report
	cache := make([]byte, r.Block*r.Blocks)
	if b.shareable {
		if cache, err = transfer.Alloc[byte](len(cache)); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, transfer.Free(cache)) }()
	}
	memory, err := newBuffer(b.common.device, cache)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, memory.free()) }()
	agent, err := b.listen(ctx, c)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, agent.Close()) }()
	layout := transfer.Layout{Layers: 1, Blocks: r.Blocks, BlockSize: r.Block}
	region, err := agent.RegisterCache("cache", typed[byte](memory), transfer.Writable, layout)
	if err != nil {
		return err
	}
	theirs, err := swapHandles(ctx, c, region.Handle())
	if err != nil {
		return err
	}
	if err := errors.Join(agent.Link(ctx, theirs.Peer())...); err != nil {
		return err
	}
	r.Transport = agent.Peers()[0].Transport
	random := rand.New(rand.NewPCG(1, 2))
	blocks := transfer.Blocks{Dst: random.Perm(r.Blocks), Src: random.Perm(r.Blocks)}
	op := transfer.PullBlocks(region, theirs, blocks)
	initiator := 0
	if b.push {
		op = transfer.PushBlocks(theirs, region, blocks)
		initiator = 1
	}
	seconds := []float64{0}
	for round, least := range []time.Duration{0, b.common.duration} { // the first touches every page
		if c.Rank() == 1 {
			fillBlocks(cache, r.Block, round)
			err = memory.upload()
		}
		err = cmp.Or(err, c.Do(ctx, tutti.Barrier()))
		if err == nil && c.Rank() == initiator {
			seconds[0], err = repeatFor(least, r.InFlight, func() error { return agent.Do(ctx, op) })
		}
		if err == nil {
			err = c.Do(ctx, tutti.AllReduce(seconds, seconds, tutti.Max))
		}
		if err != nil {
			return err
		}
		if round == 0 {
			seconds[0] = 0
		}
	}
	if err = memory.download(); err != nil || c.Rank() != 0 {
		return err
	}
	r.Microseconds = seconds[0] * 1e6
	r.BytesPerSecond = float64(len(cache)) / seconds[0]
	r.Wrong = wrongBlocks(cache, r.Block, blocks)
	return b.print()
}

// listen starts this rank's agent. Ranks on one host need no secret, but agents do, so rank 0 may make one.
func (b *transferBench) listen(ctx context.Context, c *tutti.Comm) (*transfer.Agent, error) {
	options := b.common.options()
	if b.common.values.EnsureSecret() != nil {
		secret := []byte(cryptorand.Text())
		if err := c.Do(ctx, tutti.Broadcast(secret, secret, 0)); err != nil {
			return nil, err
		}
		options = append(options, tutti.WithSecret(string(secret)))
	}
	return transfer.Listen(b.agentAddress(), options...)
}

// agentAddress returns where the agent listens. That is loopback if the ranks' rendezvous was there, or at a Unix socket.
func (b *transferBench) agentAddress() string {
	values := b.common.values
	host, _, _ := net.SplitHostPort(values.Rendezvous)
	literal, _ := netip.ParseAddr(host)
	switch {
	case len(values.Interfaces) > 0:
	case literal.IsLoopback():
		return netip.AddrPortFrom(literal, 0).String()
	case launcher.IsLoopback(host), values.Rendezvous == "" && b.common.place.OneHost:
		return "127.0.0.1:0"
	}
	return ":0"
}

// swapHandles sends this rank's handle to the other rank, and returns the other's.
func swapHandles(ctx context.Context, c *tutti.Comm, own transfer.Handle) (theirs transfer.Handle, err error) {
	out, _ := own.MarshalText()
	length := []int{0}
	if err := c.Do(ctx, tutti.Send([]int{len(out)}, 1-c.Rank(), 0), tutti.Recv(length, 1-c.Rank(), 0)); err != nil {
		return theirs, err
	}
	in := make([]byte, length[0])
	if err := c.Do(ctx, tutti.Send(out, 1-c.Rank(), 0), tutti.Recv(in, 1-c.Rank(), 0)); err != nil {
		return theirs, err
	}
	return theirs, theirs.UnmarshalText(in)
}

// repeatFor has some goroutines repeat a call, each at least once, and returns the seconds for each call.
func repeatFor(least time.Duration, goroutines int, call func() error) (float64, error) {
	var calls atomic.Int64
	var running sync.WaitGroup
	began := time.Now()
	errs := make([]error, goroutines)
	for i := range errs {
		running.Go(func() {
			for {
				errs[i] = call()
				calls.Add(1)
				if errs[i] != nil || time.Since(began) >= least {
					return
				}
			}
		})
	}
	running.Wait()
	return time.Since(began).Seconds() / float64(calls.Load()), cmp.Or(errs...)
}

// fillBlock writes a pattern that differs for every block, position and round.
func fillBlock(bytes []byte, block, round int) {
	var word [8]byte
	for value := uint64(block*2+round+1) * 0x9e3779b97f4a7c15; len(bytes) > 0; value += 0x0101010101010103 {
		binary.BigEndian.PutUint64(word[:], value)
		bytes = bytes[copy(bytes, word[:]):]
	}
}

func fillBlocks(cache []byte, size, round int) {
	for block := range len(cache) / size {
		fillBlock(cache[block*size:][:size], block, round)
	}
}

func wrongBlocks(cache []byte, size int, blocks transfer.Blocks) (wrong int) {
	want := make([]byte, size)
	for i, block := range blocks.Dst {
		fillBlock(want, blocks.Src[i], 1)
		if !bytes.Equal(cache[block*size:][:size], want) {
			wrong++
		}
	}
	return wrong
}

func (b *transferBench) print() (err error) {
	r := &b.report
	if b.common.json {
		err = json.NewEncoder(os.Stdout).Encode(r)
	} else {
		fmt.Printf("%s of %d shuffled blocks of %d B, %s memory, over %s: %.0f us, %.2f GB/s, %d wrong\n",
			r.Direction, r.Blocks, r.Block, r.Memory, r.Transport, r.Microseconds, r.BytesPerSecond/1e9, r.Wrong)
	}
	if r.Wrong > 0 {
		return fmt.Errorf("%d blocks were wrong", r.Wrong)
	}
	return err
}
