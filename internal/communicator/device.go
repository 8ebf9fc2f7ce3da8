package communicator

import (
	"context"
	"errors"
	"slices"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// startDevice readies a new communicator for device memory. Where ranks with GPUs share a host, each tries
// to map the others' memory, and all agree on whether they could. A failure in that fails the communicator.
func (c *Communicator) startDevice(ctx context.Context) error {
	able := []uint8{1}
	if c.settings.Device != nil {
		config := gpu.Config{Rank: c.rank, Size: c.size, Host: c.topology.HostOf(c.rank), Silence: c.settings.Suspicion(), Log: c.settings.Log, Release: func() {}}
		config.Failure, config.Fail, config.Explain = c.engine.Failure, c.fail, c.errorContext("").explain
		config.Transactional = c.settings.Transactional
		for _, rank := range config.Host {
			config.Cards = append(config.Cards, c.peers[rank].GPU)
		}
		if c.segment != nil {
			config.Notices, config.Release = c.segment.Notices, c.segment.Close
		}
		c.gpu = c.settings.Device.Join(config)
		if err := c.gpu.Try(); err != nil {
			c.settings.Log.Warn("tutti: device memory will be staged through the host", "rank", c.rank, "reason", err)
			able[0] = 0
		}
	}
	shares := func(host []int) bool {
		return len(slices.DeleteFunc(slices.Clone(host), func(rank int) bool { return len(c.peers[rank].GPU) == 0 })) > 1
	}
	if !slices.ContainsFunc(c.topology.Hosts, shares) {
		return nil
	}
	_, err := c.Submit(ctx, allReduceBytes(able, reduce.Min), SubmitOptions{Wait: UntilDone})
	if err == nil && able[0] == 1 && c.gpu != nil {
		c.gpu.Share()
	}
	return err
}

// stopDevice frees what the rank holds on its GPU, and the host's segment once the GPU has let go of that.
// It reports whether a failure was still holding a CUDA stream.
func (c *Communicator) stopDevice() (heldStreams bool) {
	return c.gpu != nil && c.gpu.Close()
}

// releaseStreams lets go of the CUDA streams that failed operations hold.
func (c *Communicator) releaseStreams() {
	if c.gpu != nil {
		c.gpu.ReleaseStreams()
	}
}

// onDevice reports whether any buffer, even one that is ignored, is in device memory.
func onDevice(ops []operation.Op) bool {
	for i := range ops {
		if ops[i].Dst.Device|ops[i].Src.Device != 0 {
			return true
		}
	}
	return false
}

// deviceBuffers returns the buffers that valid operations use, and whether they are in device memory.
func (c *Communicator) deviceBuffers(ops []operation.Op) (buffers []gpu.Buffers, onDevice bool, err error) {
	onHost, onlyBarriers := false, true
	for i := range ops {
		op := &ops[i]
		onlyBarriers = onlyBarriers && op.Kind == operation.Barrier
		used := func(b memory.View, r operation.Role) memory.View {
			if r == operation.Unused {
				return memory.View{}
			}
			onDevice, onHost = onDevice || b.Device != 0, onHost || b.Device == 0 && (b.Length > 0 || op.AnySource)
			return b
		}
		dst, src := op.Roles(c.rank)
		buffers = append(buffers, gpu.Buffers{Dst: used(op.Dst, dst), Src: used(op.Src, src)})
	}
	switch {
	case onDevice && onHost:
		err = errors.New("one call cannot have both host and device buffers")
	case onDevice && c.gpu == nil:
		err = errors.New("this communicator has no GPU: make it with cuda.WithDevice")
	}
	return buffers, onDevice || onlyBarriers && c.gpu != nil, err
}

// prepareForGPU gives operations on device memory their programs.
func (c *Communicator) prepareForGPU(ctx context.Context, request *engine.Request, ops []operation.Op) error {
	buffers, onDevice, err := c.deviceBuffers(ops)
	if err == nil && onDevice {
		err = c.gpu.Prepare(ctx, request, buffers)
	}
	return refusedByGPU(err)
}

// enqueue queues a request on a stream, and hands it to the engine.
func (c *Communicator) enqueue(ctx context.Context, request *engine.Request, ops []operation.Op, queueing *gpu.Queueing) error {
	buffers, onDevice, err := c.deviceBuffers(ops)
	switch {
	case err != nil:
	case onDevice:
		err = c.gpu.Enqueue(ctx, queueing, request, buffers, func() { c.engine.Start(ctx, request) })
	default: // no stream orders host memory, so the call itself must
		c.engine.Start(ctx, request)
		<-request.Done()
	}
	return refusedByGPU(err)
}

func refusedByGPU(err error) error {
	if err == nil {
		return nil
	}
	return failure.Invalid("Do or Start", err)
}
