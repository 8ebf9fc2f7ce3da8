// Package cuda runs collectives, messages and transfers on GPU memory. It loads the
// driver at run time, so it needs neither cgo nor a toolkit, and one program serves machines with and without a GPU.
//
//	device, err := cuda.Open(0, cuda.PreferGPU)
//	c, err := tutti.InitFromEnv(ctx, cuda.WithDevice(device))
//	gradient, err := cuda.Alloc[float32](device, 1<<20)
//	err = c.Do(ctx, tutti.AllReduce(gradient, gradient, tutti.Avg))
//
// [Enqueue] queues the same operations on a stream. The build tag nocuda leaves the driver and the kernels out.
package cuda

// This package binds libcuda (library.go, driver.go), decides whether a GPU can be used (probe.go, report.go), and embeds the
// kernels. Package internal/gpu manages the devices, and internal/gpu/exec runs the operations.

//go:generate go run ./gen
