package gpu

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// Ref lets another rank on this host reach an address in device memory. Its memory layout is its wire format.
type Ref struct {
	Address Pointer // in the owner's process
	Base    Pointer // of the allocation, in the owner's process
	ID      uint64  // of the allocation; 0 if it was not exported, and only the owner's process can use the Ref
	Handle  Handle
}

// devicePage is the size of the pages that CUDA IPC maps. An allocation of at least this size shares no page with another.
const devicePage = 2 << 20

// exportTable remembers which of this process's allocations have been exported.
type exportTable struct {
	mu   sync.Mutex
	byID map[uint64]*export
	// stale lists the stale IPC ranges: small allocations that were exported and have been freed. A peer may still map them.
	stale []Allocation
}

// export is the outcome of exporting one allocation. It never changes.
type export struct {
	Allocation
	handle Handle
	err    error
}

// Export returns a reference to an address in an allocation. It asks the driver only once for each allocation.
func (d *Device) Export(a Allocation, address Pointer) (Ref, error) {
	t := &d.exports
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.byID[a.ID]
	if e == nil {
		e = &export{Allocation: a, err: t.checkStale(a)}
		if e.err == nil {
			e.handle, e.err = d.driver.Export(a.Base)
		}
		t.byID[a.ID] = e
		d.ScheduleCleanup() // to notice when the allocation is freed
	}
	return Ref{address, a.Base, a.ID, e.handle}, e.err
}

// exportOwn returns a reference to the start of a sample or a window. Their peers know when to unmap those,
// so unlike the program's allocations they need not be watched.
func (d *Device) exportOwn(base Pointer) (Ref, error) {
	a, err := d.driver.Locate(base)
	if err != nil {
		return Ref{}, err
	}
	handle, err := d.driver.Export(base)
	return Ref{base, base, a.ID, handle}, err
}

// checkStale refuses a small allocation at an address where another small one has been exported.
// The driver would not let a peer that still maps the old one map the new one. The caller holds t.mu.
func (t *exportTable) checkStale(a Allocation) error {
	if a.Size >= devicePage {
		return nil
	}
	overlaps := func(b Allocation) bool { return a.Base < b.Base+Pointer(b.Size) && b.Base < a.Base+Pointer(a.Size) }
	found := slices.ContainsFunc(t.stale, overlaps)
	for _, e := range t.byID { // these may have been freed since the last cleanup pass
		if e.err == nil && e.Size < devicePage && overlaps(e.Allocation) {
			found = true
		}
	}
	if found {
		return fmt.Errorf("the small allocation at %#x lies where a peer has mapped another", a.Base)
	}
	return nil
}

func (d *Device) hasExports() bool {
	t := &d.exports
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byID) > 0
}

// sweepExports forgets the exported allocations that have been freed, and returns the IDs of those that a peer may map.
// CUDA does not report the application's frees, so it asks the driver about each allocation.
func (d *Device) sweepExports() (freed []uint64) {
	t := &d.exports
	t.mu.Lock()
	known := slices.Collect(maps.Values(t.byID))
	t.mu.Unlock()
	for _, e := range known {
		if now, err := d.driver.Locate(e.Base); err == nil && now.ID == e.ID {
			continue
		}
		t.mu.Lock()
		delete(t.byID, e.ID)
		if e.err == nil {
			freed = append(freed, e.ID)
			if e.Size < devicePage {
				t.stale = append(t.stale, e.Allocation)
			}
		}
		t.mu.Unlock()
	}
	return freed
}

// origin identifies a peer's allocation for good, so that its mapping is never mistaken for a later one at the same address.
type origin struct{ process, id uint64 }

// importTable holds the allocations of other processes that are mapped into this one.
type importTable struct {
	mu       sync.Mutex
	byOrigin map[origin]*Mapping
}

// Mapping is a peer's allocation as this process sees it. It counts references.
// While it exists, the driver keeps the memory even if the owner has freed it.
type Mapping struct {
	device *Device
	origin origin // zero if the allocation is this process's own, and there is nothing to unmap
	at     Pointer
	refs   atomic.Int32
}

// Map maps the allocation that a reference points into, unless it is mapped already. The caller must call Release.
// The driver's lock does not cover this, so a progress thread may call it.
func (d *Device) Map(owner *Identity, ref *Ref) (*Mapping, error) {
	if owner.Process == d.self.Process {
		m := &Mapping{device: d, at: ref.Base}
		if owner.GPU == d.self.GPU {
			return m, nil
		}
		return m, d.driver.EnablePeerAccess(int(owner.Ordinal))
	}
	t := &d.imports
	t.mu.Lock()
	defer t.mu.Unlock()
	key := origin{owner.Process, ref.ID}
	m := t.byOrigin[key]
	if m == nil {
		at, err := d.driver.Map(&ref.Handle)
		if err != nil {
			return nil, err
		}
		m = &Mapping{device: d, origin: key, at: at}
		t.byOrigin[key] = m
	}
	m.Retain()
	return m, nil
}

// Address translates a reference into the mapped allocation to an address in this process.
func (m *Mapping) Address(ref *Ref) Pointer { return m.at + ref.Address - ref.Base }

// On reports whether a device can use the mapping.
func (m *Mapping) On(d *Device) bool { return m.device == d }

// Retain adds a reference.
func (m *Mapping) Retain() { m.refs.Add(1) }

// Release drops a reference. After the last one, the memory is unmapped by a deferred free.
func (m *Mapping) Release() {
	if m.refs.Add(-1) > 0 || m.origin == (origin{}) {
		return
	}
	d := m.device
	d.Defer(func() {
		// An unmap waits for every stream. A graph may have been launched on one, and its replay may need Map.
		if d.imports.remove(m) {
			d.driver.Unmap(m.at)
		}
	})
}

// remove takes a mapping out of the table, and reports false if Map has handed it out again.
func (t *importTable) remove(m *Mapping) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	unused := m.refs.Load() == 0 && t.byOrigin[m.origin] == m
	if unused {
		delete(t.byOrigin, m.origin)
	}
	return unused
}
