package gpu

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// Ref lets another rank on this host reach an address. It travels as it lies in memory.
type Ref struct {
	Address, Base Pointer
	ID            uint64 // of the allocation; 0 if it was not exported
	Handle        Handle
}

// ownPage is the least size of an allocation that shares its pages with no other.
const ownPage = 2 << 20

type exports struct {
	exportMu sync.Mutex
	exported map[uint64]*export
	haunted  []Allocation // small ones that were exported, and have been freed
}

type export struct {
	Allocation
	handle Handle
	err    error
}

// Export returns a reference to an address in an allocation.
func (d *Device) Export(a Allocation, address Pointer) (Ref, error) {
	d.exportMu.Lock()
	defer d.exportMu.Unlock()
	e := d.exported[a.ID]
	if e == nil {
		e = &export{Allocation: a}
		if e.err = d.checkGround(a); e.err == nil {
			e.handle, e.err = d.driver.Export(a.Base)
		}
		d.exported[a.ID] = e
	}
	return Ref{address, a.Base, a.ID, e.handle}, e.err
}

// checkGround refuses a small allocation where another has been. The driver would not let a peer that still has that one map this one.
func (d *Device) checkGround(a Allocation) error {
	if a.Size >= ownPage {
		return nil
	}
	overlaps := func(b Allocation) bool { return a.Base < b.Base+Pointer(b.Size) && b.Base < a.Base+Pointer(a.Size) }
	found := false
	for _, e := range d.exported {
		found = found || e.err == nil && e.Size < ownPage && overlaps(e.Allocation)
	}
	for _, b := range d.haunted {
		found = found || overlaps(b)
	}
	if found {
		return fmt.Errorf("the small allocation at %#x lies where a peer has mapped another", a.Base)
	}
	return nil
}

// sweepExports forgets the allocations that have been freed, and returns those that a peer may have mapped.
func (d *Device) sweepExports() (freed []uint64) {
	d.exportMu.Lock()
	known := make([]*export, 0, len(d.exported))
	for _, e := range d.exported {
		known = append(known, e)
	}
	d.exportMu.Unlock()
	for _, e := range known {
		if now, err := d.driver.Locate(e.Base); err == nil && now.ID == e.ID {
			continue
		}
		d.exportMu.Lock()
		if delete(d.exported, e.ID); e.err == nil {
			if freed = append(freed, e.ID); e.Size < ownPage {
				d.haunted = append(d.haunted, e.Allocation)
			}
		}
		d.exportMu.Unlock()
	}
	return freed
}

// origin names an allocation for good, so that no mapping is ever taken for one that has its address later.
type origin struct{ process, id uint64 }

type imports struct {
	importMu sync.Mutex
	mapped   map[origin]*Mapping
}

// Mapping is a peer's allocation, in this process. It keeps the memory from being freed.
type Mapping struct {
	device  *Device
	origin  origin
	at      Pointer
	holders atomic.Int32
}

// Map returns the mapping of what a reference lies in. The caller holds it until Release.
func (d *Device) Map(owner *Identity, ref *Ref) (*Mapping, error) {
	if owner.Process == d.self.Process {
		m := &Mapping{device: d, at: ref.Base}
		if owner.GPU == d.self.GPU {
			return m, nil
		}
		return m, d.driver.Reach(int(owner.Ordinal))
	}
	d.importMu.Lock()
	defer d.importMu.Unlock()
	key := origin{owner.Process, ref.ID}
	m := d.mapped[key]
	if m == nil {
		at, err := d.driver.Map(&ref.Handle)
		if err != nil {
			return nil, err
		}
		m = &Mapping{device: d, origin: key, at: at}
		d.mapped[key] = m
	}
	m.holders.Add(1)
	return m, nil
}

// Address returns where a reference into the mapping leads.
func (m *Mapping) Address(ref *Ref) Pointer { return m.at + ref.Address - ref.Base }

// On reports whether a device can use the mapping.
func (m *Mapping) On(d *Device) bool { return m.device == d }

func (m *Mapping) hold() { m.holders.Add(1) }

// Release lets go. After the last holder has, the memory is unmapped as soon as that is safe.
func (m *Mapping) Release() {
	d := m.device
	if m.holders.Add(-1) > 0 || m.origin == (origin{}) {
		return
	}
	d.later(func() {
		d.importMu.Lock()
		defer d.importMu.Unlock()
		if m.holders.Load() == 0 && d.mapped[m.origin] == m {
			delete(d.mapped, m.origin)
			d.driver.Unmap(m.at)
		}
	})
}
