package verbstest

import (
	"math"
	"slices"
	"syscall"
)

// These are the limits of every device.
const (
	maxWR      = 1 << 15
	maxSGE     = 30
	maxCQE     = 1<<22 - 1
	maxReads   = 16
	maxMessage = 1 << 30
	maxObjects = 1 << 17 // reported for each kind of object, and not enforced
	vectors    = 4
)

// device is an ibv_device. An adapter has a new one after each reset.
type device struct {
	handle
	c       cDevice
	adapter *Adapter
	dead    bool

	lists      int // the device lists that hold it and have not been freed
	contexts   []*deviceContext
	queuePairs map[uint32]*queuePair
	regions    map[uint32]*memoryRegion // by lkey and by rkey
}

type deviceList struct {
	handle
	addresses []uintptr // ends with a null pointer
	devices   []*device
}

// deviceContext is an ibv_context.
type deviceContext struct {
	handle
	c        cContext
	device   *device
	events   *eventQueue[cAsyncEvent]
	children int // protection domains, completion queues and channels
}

func (a *Adapter) newDevice() *device {
	d := &device{adapter: a, queuePairs: map[uint32]*queuePair{}, regions: map[uint32]*memoryRegion{}}
	d.c.nodeType = nodeChannelAdapter
	copy(d.c.name[:], a.Name)
	a.host.publish(d, addressOf(&d.c))
	return d
}

// listDevices lists the devices by name, which puts a front end first.
func (h *Host) listDevices(args arguments) (uintptr, syscall.Errno) {
	list := &deviceList{}
	for _, a := range h.adapters {
		if !a.device.dead {
			list.devices = append(list.devices, a.device)
		}
	}
	slices.SortFunc(list.devices, func(a, b *device) int { return slices.Compare(a.c.name[:], b.c.name[:]) })
	for _, d := range list.devices {
		d.lists++
		list.addresses = append(list.addresses, addressOf(&d.c))
	}
	list.addresses = append(list.addresses, 0)
	if count := args[0]; count != 0 {
		*at[int32](count) = int32(len(list.devices))
	}
	return h.publish(list, addressOf(&list.addresses[0])), 0
}

func (l *deviceList) free(arguments) (uintptr, syscall.Errno) {
	l.destroyed = true
	clear(l.addresses)
	for _, d := range l.devices {
		d.lists--
	}
	return 0, 0
}

// checkReferenced enforces the rule that a device is valid only while a list or an open context refers to it.
func (d *device) checkReferenced() {
	if d.lists == 0 && len(d.contexts) == 0 {
		d.fabric.violate("%v was used after ibv_free_device_list without being open", d.adapter)
	}
}

func (d *device) name(arguments) (uintptr, syscall.Errno) {
	d.checkReferenced()
	return addressOf(&d.c.name), 0
}

func (d *device) open(arguments) (uintptr, syscall.Errno) {
	d.checkReferenced()
	if d.dead {
		return 0, syscall.EIO
	}
	h := d.host
	events, errno := newEventQueue[cAsyncEvent](h.fabric)
	if errno != 0 {
		return 0, errno
	}
	c := &deviceContext{device: d, events: events, c: cContext{
		device: addressOf(&d.c), commandFD: -1, asyncFD: int32(events.fd), vectors: vectors,
		pollCQ: h.functionAddress(indexPollCQ), reqNotifyCQ: h.functionAddress(indexReqNotifyCQ),
		postSend: h.functionAddress(indexPostSend), postRecv: h.functionAddress(indexPostRecv),
	}}
	d.contexts = append(d.contexts, c)
	h.open.Contexts++
	return h.publish(c, addressOf(&c.c)), 0
}

func (c *deviceContext) close(arguments) (uintptr, syscall.Errno) {
	if c.children > 0 { // the real library would go ahead, and leave them dangling
		c.fabric.violate("a context of %v was closed before its objects were destroyed", c.device.adapter)
		return 0, syscall.EBUSY
	}
	c.destroyed = true
	c.events.close()
	c.device.contexts = slices.DeleteFunc(c.device.contexts, func(other *deviceContext) bool { return other == c })
	c.host.open.Contexts--
	return 0, 0
}

func (c *deviceContext) queryDevice(args arguments) (uintptr, syscall.Errno) {
	if c.device.dead {
		return 0, syscall.EIO
	}
	*at[cDeviceAttr](args[0]) = cDeviceAttr{
		maxMRSize: math.MaxUint64, maxQP: maxObjects, maxCQ: maxObjects, maxMR: maxObjects, maxPD: maxObjects,
		maxWR: maxWR, maxSGE: maxSGE, maxReadSGE: maxSGE, maxCQE: maxCQE,
		maxResponderReads: maxReads, maxInitiatorReads: maxReads, maxPkeys: uint16(c.device.adapter.pkeys()), ports: 1,
	}
	return 0, 0
}

func (c *deviceContext) queryPort(args arguments) (uintptr, syscall.Errno) {
	port, a := uint8(args[0]), c.device.adapter
	switch {
	case c.device.dead:
		return 0, syscall.EIO
	case port != 1:
		return 0, syscall.EINVAL
	}
	attr := cPortAttr{
		state: portActive, maxMTU: mtu4096, activeMTU: a.activeMTU(), gids: gidTableLength, maxMessage: maxMessage,
		pkeys: uint16(a.pkeys()), lid: a.lid, linkLayer: a.linkLayer(),
	}
	if a.down {
		attr.state = portDown
	}
	if a.grhRequired || a.linkLayer() == linkEthernet {
		attr.flags = portGRHRequired
	}
	*at[cPortAttr](args[1]) = attr
	return 0, 0
}
