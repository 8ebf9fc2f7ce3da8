package tutti

import (
	"context"
	"errors"
	"slices"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// attachGPU readies a new communicator for device memory. Where ranks with GPUs share a host, each tries
// to map the others' memory, and all agree on whether they could. A failure in that fails the communicator.
func (c *Comm) attachGPU(ctx context.Context) error {
	n := c.node
	able := []uint8{1}
	if n.values.Device != nil {
		config := gpu.Config{Rank: c.rank, Size: c.size, Host: n.topology.HostOf(c.rank), Silence: n.values.Suspicion(), Log: n.values.Log, Release: func() {}}
		config.Failure, config.Fail, config.Explain = c.engine.Failure, c.fail, n.viewpoint().explain
		config.Transactional = n.values.Transactional
		for _, rank := range config.Host {
			config.Cards = append(config.Cards, n.roster[rank].GPU)
		}
		if n.segment != nil {
			config.Notices, config.Release = n.segment.Notices, n.segment.Close
		}
		n.gpu = n.values.Device.Join(config)
		if err := n.gpu.Try(); err != nil {
			n.values.Log.Warn("tutti: device memory will be staged through the host", "rank", c.rank, "reason", err)
			able[0] = 0
		}
	}
	shares := func(host []int) bool {
		return len(slices.DeleteFunc(slices.Clone(host), func(rank int) bool { return len(n.roster[rank].GPU) == 0 })) > 1
	}
	if !slices.ContainsFunc(n.topology.Hosts, shares) {
		return nil
	}
	err := c.Do(ctx, AllReduce(able, able, Min))
	if err == nil && able[0] == 1 && n.gpu != nil {
		n.gpu.Share()
	}
	return err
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
func (c *Comm) deviceBuffers(ops []operation.Op) (buffers []gpu.Buffers, onDevice bool, err error) {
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
	case onDevice && c.node.gpu == nil:
		err = errors.New("this communicator has no GPU: make it with cuda.WithDevice")
	}
	return buffers, onDevice || onlyBarriers && c.node.gpu != nil, err
}

// prepareForGPU gives operations on device memory their programs.
func (c *Comm) prepareForGPU(ctx context.Context, request *engine.Request, ops []operation.Op) error {
	buffers, onDevice, err := c.deviceBuffers(ops)
	if err == nil && onDevice {
		err = c.node.gpu.Prepare(ctx, request, buffers)
	}
	return refusedByGPU(err)
}

// start hands a request to the engine, and queues it on a stream if ctx names one.
func (c *Comm) start(ctx context.Context, request *engine.Request, ops []operation.Op) error {
	queueing := gpu.QueueingOf(ctx)
	if queueing == nil {
		if onDevice(ops) {
			if err := c.prepareForGPU(ctx, request, ops); err != nil {
				return err
			}
		}
		if limit := operation.MannerOf(ctx).Attend; limit > 0 {
			c.engine.Attend(ctx, request, limit)
		} else {
			c.engine.Start(ctx, request)
		}
		return nil
	}
	buffers, onDevice, err := c.deviceBuffers(ops)
	switch {
	case err != nil:
	case onDevice:
		err = c.node.gpu.Enqueue(ctx, queueing, request, buffers, func() { c.engine.Start(ctx, request) })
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
	return invalid("Do or Start", err)
}
