package topo

import (
	"cmp"
	"slices"
)

// FastAdapters returns the adapters that suit a job's data: the RDMA devices that are up, or if there are none, the
// interfaces that are up. It leaves out those with less than half the speed of the fastest, such as a cloud's front end.
func (h Hardware) FastAdapters() []Adapter {
	adapters := slices.DeleteFunc(slices.Clone(h.Adapters), func(a Adapter) bool { return !a.Up })
	if slices.ContainsFunc(adapters, func(a Adapter) bool { return a.RDMA }) {
		adapters = slices.DeleteFunc(adapters, func(a Adapter) bool { return !a.RDMA })
	}
	var fastest float64
	for _, a := range adapters {
		fastest = max(fastest, a.Gbps)
	}
	return slices.DeleteFunc(adapters, func(a Adapter) bool { return a.Gbps < fastest/2 })
}

// NearestAdapters returns the candidates in the order in which the GPU with an ordinal should use them.
// The GPU's own adapter comes first. The others follow by distance, and then by PCI address.
//
// The candidates are shared out among all GPUs of the machine, and each GPU has one to itself if there are enough.
// Hidden GPUs get their share too. So processes that see different GPUs agree without talking, if they give the same candidates.
func (h Hardware) NearestAdapters(ordinal int, candidates []Adapter) []Adapter {
	if len(candidates) == 0 {
		return nil
	}
	gpu := h.GPUs[ordinal].Location
	adapters := slices.SortedFunc(slices.Values(candidates), compareAdapters)
	own := shareOut(h.allGPUs(), adapters)[gpu.Address]
	first := adapters[own]
	others := slices.Delete(adapters, own, own+1)
	slices.SortStableFunc(others, func(a, b Adapter) int {
		return cmp.Compare(PCIDistance(gpu, a.Location), PCIDistance(gpu, b.Location))
	})
	return slices.Insert(others, 0, first)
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

// shareOut returns the index of each GPU's own adapter. No adapter serves more than an equal share of the GPUs, rounded up.
//
// The nearest pairs are made first, so that a GPU never loses the adapter on its own switch to a GPU that is farther away.
// Among adapters at one distance, a GPU takes the least used. Of those it takes one on the least used card, since the
// ports of a card share its PCIe link.
func shareOut(gpus []Location, adapters []Adapter) map[PCIAddress]int {
	share := (len(gpus) + len(adapters) - 1) / len(adapters)
	users := make([]int, len(adapters))
	cardUsers := make(map[PCIAddress]int)
	byUse := func(i, j int) int {
		return cmp.Or(users[i]-users[j], cardUsers[adapters[i].Address.card()]-cardUsers[adapters[j].Address.card()])
	}
	own := make(map[PCIAddress]int)
	for distance := range UnknownDistance + 1 {
		for _, gpu := range gpus {
			if _, served := own[gpu.Address]; served {
				continue
			}
			var choices []int
			for i, adapter := range adapters {
				if users[i] < share && PCIDistance(gpu, adapter.Location) == distance {
					choices = append(choices, i)
				}
			}
			if len(choices) > 0 {
				chosen := slices.MinFunc(choices, byUse)
				own[gpu.Address] = chosen
				users[chosen]++
				cardUsers[adapters[chosen].Address.card()]++
			}
		}
	}
	return own
}
