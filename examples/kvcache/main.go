// Command kvcache serves requests with a prefill worker and a decode worker, which is killed and replaced:
//
//	go run ./examples/kvcache
//
// The decode worker grants the pages of one request, the prefill worker pushes into them, and
// a notification starts the decoding. Pipes stand in for the calls of a serving system.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// A model of 32 layers, with 8 KV heads of 128 dimensions. A page holds the keys and values of 16 tokens.
const (
	layers       = 32
	pageTokens   = 16
	pageElements = 2 * pageTokens * 8 * 128
	pages        = 64
)

var layout = transfer.Layout{Layers: layers, Blocks: pages, BlockSize: 2 * pageElements}

// worker is what both kinds have: a cache, and an agent that serves it.
type worker struct {
	agent  *transfer.Agent
	cache  []tutti.BFloat16
	region *transfer.Region
}

func newWorker(address string) (w worker, err error) {
	if w.agent, err = transfer.Listen(address); err != nil {
		return w, err
	}
	if w.cache, err = transfer.Alloc[tutti.BFloat16](layers * pages * pageElements); err != nil {
		return w, err
	}
	w.region, err = w.agent.RegisterCache("kv", tutti.BufferOf(w.cache), transfer.Private, layout)
	return w, err
}

func (w worker) page(layer, page int) []tutti.BFloat16 {
	return w.cache[(layer*pages+page)*pageElements:][:pageElements]
}

// activation stands in for the model.
func activation(request, layer, position int) tutti.BFloat16 {
	return tutti.BFloat16(request*7919 + layer*251 + position)
}

func main() {
	log.SetFlags(0)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	run := prefill
	if len(os.Args) > 1 {
		run = func(ctx context.Context) error { return decode(ctx, os.Args[1]) }
	}
	err := run(ctx)
	cancel()
	if err != nil {
		log.Fatal(err)
	}
}

func prefill(ctx context.Context) error {
	if err := os.Setenv("TUTTI_SECRET", rand.Text()); err != nil {
		return err
	}
	w, err := newWorker("127.0.0.1:0")
	if err != nil {
		return err
	}
	defer w.agent.Close()
	decoder, err := startDecoder(ctx, w.agent, "127.0.0.1:0")
	if err != nil {
		return err
	}
	for id := range 6 {
		r := request{ID: id, Tokens: 300 + 100*id}
		err := w.serve(ctx, decoder, r, id == 3)
		if errors.Is(err, transfer.ErrStale) {
			fmt.Printf("request %d: %v\n", id, err)
			decoder, err = startDecoder(ctx, w.agent, decoder.address)
			if err == nil {
				fmt.Println("a new decode worker has taken its address")
				err = w.serve(ctx, decoder, r, false)
			}
		}
		if err != nil {
			return err
		}
	}
	return decoder.stop()
}

// serve computes a request's cache, and sends each layer on while it computes the next.
func (w worker) serve(ctx context.Context, d *decoder, r request, killIt bool) error {
	var granted reservation
	if err := errors.Join(d.requests.Encode(r), d.replies.Decode(&granted)); err != nil {
		return err
	}
	blocks := transfer.Blocks{Dst: granted.Pages, Layers: 1}
	for page := range granted.Pages {
		blocks.Src = append(blocks.Src, page)
	}
	var pushes []*transfer.Request
	for layer := range layers {
		for _, page := range blocks.Src {
			values := w.page(layer, page)
			for i := range values {
				values[i] = activation(r.ID, layer, page*pageElements+i)
			}
		}
		if killIt && layer == layers/2 {
			d.kill()
		}
		blocks.FirstLayer = layer
		push := transfer.PushBlocks(granted.Handle, w.region, blocks).Notify(fmt.Append(nil, r.ID))
		pushes = append(pushes, w.agent.Start(ctx, push))
	}
	var failure error
	for _, push := range pushes {
		failure = cmp.Or(failure, push.Wait(ctx))
	}
	if failure != nil {
		return failure
	}
	var result string
	if err := d.replies.Decode(&result); err != nil {
		return err
	}
	fmt.Printf("request %d: %d tokens in %d pages, %s\n", r.ID, r.Tokens, len(granted.Pages), result)
	return nil
}
