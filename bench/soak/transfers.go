package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/transfer"
)

const (
	blockSize = 16 << 10
	blocks    = 64
)

var errTransfer = errors.New("a transfer failed")

// cache is a worker's agent, with pages that it grants and pages for its own transfers.
type cache struct {
	agent        *transfer.Agent
	granted, own pages
}

type pages struct {
	*transfer.Region
	data []byte
}

func newCache(faults *fault.Set) *cache {
	agent, err := transfer.Listen("127.0.0.1:0", tutti.WithFaults(faults))
	must(err)
	register := func(name string, data []byte) pages {
		layout := transfer.Layout{Layers: 1, Blocks: blocks, BlockSize: blockSize}
		region, err := agent.RegisterCache(name, tutti.BufferOf(data), transfer.Private, layout)
		must(err)
		return pages{region, data}
	}
	go func() {
		for err := error(nil); err == nil; {
			_, err = agent.NextEvent(context.Background())
		}
	}()
	// On one host pulls then map their source, and pushes go through rings.
	shareable, err := transfer.Alloc[byte](blocks * blockSize)
	must(err)
	return &cache{agent, register("granted", shareable), register("own", make([]byte, blocks*blockSize))}
}

func noise(salt uint64, rank, block int) []byte {
	data, random := make([]byte, 0, blockSize), rand.NewPCG(salt, uint64(rank*blocks+block))
	for len(data) < blockSize {
		data = binary.LittleEndian.AppendUint64(data, random.Uint64())
	}
	return data
}

func (p pages) fill(list []int, salt uint64, rank int) {
	for i, block := range list {
		copy(p.data[block*blockSize:], noise(salt, rank, i))
	}
}

func (p pages) check(what string, list []int, salt uint64, rank int) {
	for i, block := range list {
		must(compare(what, p.data[block*blockSize:], noise(salt, rank, i)))
	}
}

// transfer has each rank grant some pages to another, which pulls them and then pushes new contents.
func (w *worker) transfer(ctx context.Context, c *tutti.Comm, random *rand.Rand) error {
	if c.Size() < 3 {
		return nil
	}
	agent, granted, own := w.cache.agent, w.cache.granted, w.cache.own
	shift := 1 + random.IntN((c.Size()-1)/2) // no two ranks grant to each other, so either may unlink
	count := 1 + random.IntN(blocks)
	grantor, grantee := (c.Rank()+shift)%c.Size(), (c.Rank()+c.Size()-shift)%c.Size()
	theirs, ours := random.Perm(blocks)[:count], random.Perm(blocks)[:count]
	pulled, pushed := random.Uint64(), random.Uint64()
	unlink := random.IntN(2) == 0

	granted.fill(theirs, pulled, c.Rank())
	grant, err := granted.Grant(transfer.Writable, theirs)
	must(err)
	defer grant.Revoke()
	text, err := grant.Handle().MarshalText()
	must(err)
	received := make([]byte, 1024)
	text = append(text, make([]byte, len(received)-len(text))...)
	if err := c.Do(ctx, tutti.Send(text, grantee, 0), tutti.Recv(received, grantor, 0)); err != nil {
		return err
	}
	var handle transfer.Handle
	must(handle.UnmarshalText(bytes.TrimRight(received, "\x00")))
	failure := errors.Join(agent.Link(ctx, handle.Peer())...)
	// A fault may fail a link that is being made, so none is armed until all are.
	if err := c.Do(ctx, tutti.Barrier()); err != nil {
		return err
	}
	w.armSome(c, random)
	if failure == nil {
		failure = agent.Do(ctx, transfer.PullBlocks(own.Region, handle, transfer.Blocks{Dst: ours, Src: theirs}))
	}
	if failure == nil {
		w.report.Counts["pulls"]++
		own.check("a pull", ours, pulled, grantor)
		own.fill(ours, pushed, c.Rank())
		push := transfer.PushBlocks(handle, own.Region, transfer.Blocks{Dst: theirs, Src: ours})
		failure = agent.Start(ctx, push.Notify([]byte("done"))).Wait(ctx)
	}
	w.disarm()
	all, err := c.Agree(ctx, failure == nil)
	if all {
		w.report.Counts["pushes"]++
		granted.check("a push", theirs, pushed, grantee)
	}
	if all && unlink {
		failure = errors.Join(agent.Unlink(ctx, handle.Peer())...)
	}
	if failure != nil {
		_ = w.tolerate(fmt.Errorf("%w: %w", errTransfer, failure)) // the communicator has not failed
	}
	return err
}
