// Command allreduce averages a vector over its ranks. Start it with:
//
//	go build -o /tmp/allreduce ./examples/allreduce
//	go run ./cmd/tutti run -n 4 -- /tmp/allreduce
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/tutti-ccl/tutti"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	c, err := tutti.InitFromEnv(ctx)
	if err != nil {
		return err
	}
	defer c.Close()

	gradient := []float32{float32(c.Rank()), 10}
	if err := c.Do(ctx, tutti.AllReduce(gradient, gradient, tutti.Avg)); err != nil {
		return err
	}
	fmt.Println(gradient)
	return nil
}
