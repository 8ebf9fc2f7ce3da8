package topo

import (
	"cmp"
	"slices"
)

// IsSlow reports whether an adapter is too slow to carry a job's data beside the fastest, as a cloud's front end is.
func IsSlow(gbps, fastest float64) bool { return 2*gbps <= fastest && fastest > 0 }

// FastAdapters returns the adapters that suit a job's data: the RDMA devices that are up, or if there are none, the
// interfaces that are up. It leaves out the slow ones.
func (h Hardware) FastAdapters() []Adapter {
	adapters := slices.DeleteFunc(slices.Clone(h.Adapters), func(a Adapter) bool { return !a.Up })
	if slices.ContainsFunc(adapters, func(a Adapter) bool { return a.RDMA }) {
		adapters = slices.DeleteFunc(adapters, func(a Adapter) bool { return !a.RDMA })
	}
	var fastest float64
	for _, a := range adapters {
		fastest = max(fastest, a.Gbps)
	}
	return slices.DeleteFunc(adapters, func(a Adapter) bool { return IsSlow(a.Gbps, fastest) })
}

// NearestAdapter returns the first of the fast adapters that falls to the GPU with an ordinal. It reports false if there are none.
func (h Hardware) NearestAdapter(ordinal int) (Adapter, bool) {
	adapters := h.FastAdapters()
	taken := h.Assign(Claim{GPU: h.GPUs[ordinal].Address}, adapters).Taken
	if taken == nil {
		return Adapter{}, false
	}
	return adapters[taken[0]], true
}

func compareAdapters(a, b Adapter) int {
	return cmp.Or(cmp.Compare(a.Address, b.Address), cmp.Compare(a.Name, b.Name))
}

// allGPUs returns the locations of the visible and the hidden GPUs, by PCI address.
func (h Hardware) allGPUs() []Location {
	all := slices.Clone(h.HiddenGPUs)
	for _, gpu := range h.GPUs {
		all = append(all, gpu.Location)
	}
	slices.SortFunc(all, func(a, b Location) int { return cmp.Compare(a.Address, b.Address) })
	return all
}
