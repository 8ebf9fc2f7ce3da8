package cuda_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
)

// The same program runs with and without a GPU. It has one rank here, and would normally call InitFromEnv.
func Example() {
	ctx := context.Background()
	check := func(errs ...error) {
		if err := errors.Join(errs...); err != nil {
			log.Fatal(err)
		}
	}
	device, err := cuda.Open(0, cuda.PreferGPU)
	check(err)
	id, err := tutti.NewID(tutti.WithInterfaces("lo"))
	check(err)
	c, err := tutti.Init(ctx, id, 1, 0, cuda.WithDevice(device), tutti.WithInterfaces("lo"))
	check(err)
	defer c.Close()

	values := []float32{1, 2, 3}
	gradient, err := cuda.Alloc[float32](device, len(values))
	check(err, device.Copy(gradient, tutti.BufferOf(values)))
	request := cuda.Enqueue(ctx, c, 0, tutti.AllReduce(gradient, gradient, tutti.ScaledSum(0.5)))
	check(request.Wait(ctx)) // first, since a failure would hold the stream, and Free waits for that
	check(device.Copy(tutti.BufferOf(values), gradient), device.Free(gradient))
	fmt.Println(values)
	// Output: [0.5 1 1.5]
}
