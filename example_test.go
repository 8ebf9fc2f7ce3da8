package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/tutti-ccl/tutti"
)

// runRanks runs each rank of a communicator on a goroutine. Ranks are more often
// processes, to which the application carries the ID.
func runRanks(size int, program func(context.Context, *tutti.Comm)) {
	ctx := context.Background()
	id, err := tutti.NewID()
	if err != nil {
		log.Fatal(err)
	}
	var ranks sync.WaitGroup
	for rank := range size {
		ranks.Go(func() {
			c, err := tutti.Init(ctx, id, size, rank)
			if err != nil {
				log.Fatal(err)
			}
			defer c.Close()
			program(ctx, c)
		})
	}
	ranks.Wait()
}

func ExampleAllReduce() {
	runRanks(4, func(ctx context.Context, c *tutti.Comm) {
		gradient := []float32{float32(c.Rank()), 10}
		if err := c.Do(ctx, tutti.AllReduce(gradient, gradient, tutti.Avg)); err != nil {
			log.Fatal(err)
		}
		if c.Rank() == 0 {
			fmt.Println(gradient)
		}
	})
	// Output: [1.5 10]
}

// Ranks first learn each other's lengths, and then gather the data.
func ExampleAllGatherV() {
	runRanks(3, func(ctx context.Context, c *tutti.Comm) {
		word := []byte([]string{"all ", "together ", "now"}[c.Rank()])
		lengths := make([]int, c.Size())
		if err := c.Do(ctx, tutti.AllGather(lengths, []int{len(word)})); err != nil {
			log.Fatal(err)
		}
		sentence := make([]byte, lengths[0]+lengths[1]+lengths[2])
		if err := c.Do(ctx, tutti.AllGatherV(sentence, word, lengths, nil)); err != nil {
			log.Fatal(err)
		}
		if c.Rank() == 0 {
			fmt.Println(string(sentence))
		}
	})
	// Output: all together now
}

// Each rank passes a value round a ring, and is free to compute meanwhile.
func ExampleComm_Start() {
	runRanks(3, func(ctx context.Context, c *tutti.Comm) {
		right, left := (c.Rank()+1)%c.Size(), (c.Rank()+c.Size()-1)%c.Size()
		out, in := []int{100 + c.Rank()}, make([]int, 1)
		request := c.Start(ctx, tutti.Send(out, right, 0), tutti.Recv(in, left, 0))
		if err := request.Wait(ctx); err != nil {
			log.Fatal(err)
		}
		if c.Rank() == 0 {
			fmt.Println(in)
		}
	})
	// Output: [102]
}

func ExamplePeerError() {
	runRanks(3, func(ctx context.Context, c *tutti.Comm) {
		if c.Rank() == 2 {
			c.Abort()
			return
		}
		err := c.Do(ctx, tutti.Barrier())
		if peer, ok := errors.AsType[*tutti.PeerError](err); ok && c.Rank() == 0 {
			fmt.Println("rank", peer.Rank, "failed", peer.Op, "by aborting:", errors.Is(err, tutti.ErrAborted))
		}
	})
	// Output: rank 2 failed Barrier by aborting: true
}
