package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"time"

	"github.com/tutti-ccl/tutti/transfer"
)

type request struct{ ID, Tokens int }

// reservation is the pages that a decode worker has set aside, and the right to write them.
type reservation struct {
	Pages  []int
	Handle transfer.Handle
}

// decode is the decode worker.
func decode(ctx context.Context, address string) error {
	w, err := newWorker(address)
	if err != nil {
		return err
	}
	defer w.agent.Close()
	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	err = replies.Encode(w.agent.Address())
	for r := (request{}); err == nil && requests.Decode(&r) == nil; {
		err = w.receive(ctx, r, replies)
	}
	return err
}

func (w worker) receive(ctx context.Context, r request, replies *json.Encoder) error {
	free := rand.Perm(pages)[:(r.Tokens+pageTokens-1)/pageTokens]
	grant, err := w.region.Grant(transfer.Writable, free)
	if err != nil {
		return err
	}
	defer grant.Revoke() // whatever has become of the prefill worker, the pages are then safe to reuse
	if err := replies.Encode(reservation{free, grant.Handle()}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	for arrived := 0; arrived < layers; {
		event, err := w.agent.NextEvent(ctx)
		if err != nil {
			return err
		}
		if event.Kind == transfer.Notified && string(event.Note) == fmt.Sprint(r.ID) {
			arrived++
		}
	}
	for layer := range layers {
		for n, page := range free {
			for i, value := range w.page(layer, page) {
				if value != activation(r.ID, layer, n*pageElements+i) {
					return fmt.Errorf("layer %d of page %d is wrong", layer, page)
				}
			}
		}
	}
	return replies.Encode("all values correct")
}

// decoder is the decode worker, as the prefill worker sees it.
type decoder struct {
	process  *exec.Cmd
	stdin    io.Closer
	requests *json.Encoder
	replies  *json.Decoder
	address  string
}

func startDecoder(ctx context.Context, agent *transfer.Agent, address string) (*decoder, error) {
	self, err := os.Executable()
	d := &decoder{process: exec.CommandContext(ctx, self, address)}
	d.process.Stderr = os.Stderr
	stdin, inErr := d.process.StdinPipe()
	stdout, outErr := d.process.StdoutPipe()
	if err := cmp.Or(err, inErr, outErr, d.process.Start()); err != nil {
		return nil, err
	}
	d.stdin = stdin
	d.requests = json.NewEncoder(stdin)
	d.replies = json.NewDecoder(stdout)
	if err := d.replies.Decode(&d.address); err != nil {
		return nil, err
	}
	return d, errors.Join(agent.Link(ctx, d.address)...)
}

func (d *decoder) kill() {
	_ = d.process.Process.Kill()
	_ = d.process.Wait() // which reports the kill
}

func (d *decoder) stop() error { return errors.Join(d.stdin.Close(), d.process.Wait()) }
