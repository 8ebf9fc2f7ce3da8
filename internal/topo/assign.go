package topo

import (
	"cmp"
	"fmt"
	"math/big"
	"slices"
)

// Claim says where a rank runs, which decides the adapters that are its own.
type Claim struct {
	// GPU is the rank's GPU. If it is 0, the rest counts.
	GPU PCIAddress
	// Cores has the CPU affinity of each rank of the host, as in PeerInfo, and Index says which of those this rank is.
	// A rank that gives none has the host to itself.
	Cores [][]byte
	Index int
}

// ClaimOf returns the claim of a rank that has no GPU. Ranks that cannot share memory still share their machine's adapters.
func (t PeerTable) ClaimOf(rank int) (c Claim) {
	for other := range t {
		if other == rank {
			c.Index = len(c.Cores)
		}
		if t[other].Machine == t[rank].Machine && t[other].Name == t[rank].Name {
			c.Cores = append(c.Cores, t[other].Cores)
		}
	}
	return c
}

// Assignment says which of some adapters a rank takes, by their indices.
type Assignment struct {
	// Own are the rank's share of the adapters, whether they are up or not. So a failure moves no other rank.
	Own []int
	// Taken are those that the rank uses now: its own that are up, or else others that stand in for them.
	Taken []int
	// Why explains Taken to people.
	Why string
}

// Assign shares adapters out among the ranks of a host, and returns one rank's share. The ranks agree without talking.
//
// A rank with a GPU competes with all GPUs of the machine, since other communicators and other jobs use those.
// A rank none of whose adapters is up spreads its load evenly over the rest.
func (h Hardware) Assign(claim Claim, adapters []Adapter) (a Assignment) {
	var all, up []int
	for i := range adapters {
		all = append(all, i)
		if adapters[i].Up {
			up = append(up, i)
		}
	}
	if len(up) == 0 {
		return a
	}
	r := h.rivalsOf(claim)
	a.Own = r.share(adapters, all)
	a.Taken = slices.DeleteFunc(slices.Clone(a.Own), func(i int) bool { return !adapters[i].Up })
	switch {
	case len(a.Taken) > 0:
		a.Why = r.explain(adapters, a.Taken[0])
	case r.count%len(up) == 0:
		a.Taken = r.share(adapters, up)
		a.Why = fmt.Sprintf("its own adapter %s is down, so it shares this one", adapters[a.Own[0]].Name)
	default:
		a.Taken = up
		a.Why = fmt.Sprintf("its own adapter %s is down, so it spreads its load over the rest", adapters[a.Own[0]].Name)
	}
	return a
}

// rivals are the GPUs or the ranks that compete for a host's adapters.
type rivals struct {
	count, self int
	areGPUs     bool
	distance    func(rival int, to Location) Distance
}

func (h Hardware) rivalsOf(claim Claim) rivals {
	if claim.GPU != 0 {
		gpus := h.allGPUs()
		self := slices.IndexFunc(gpus, func(l Location) bool { return l.Address == claim.GPU })
		if self < 0 {
			self, gpus = len(gpus), append(gpus, Location{Address: claim.GPU, NUMANode: -1})
		}
		return rivals{len(gpus), self, true, func(gpu int, to Location) Distance { return PCIDistance(gpus[gpu], to) }}
	}
	return rivals{max(len(claim.Cores), 1), claim.Index, false, func(rank int, to Location) Distance {
		node := h.NodeCPUs[to.NUMANode]
		if claim.Cores == nil || node == nil {
			return NODE
		}
		if cores := new(big.Int).SetBytes(claim.Cores[rank]); cores.And(cores, node).Sign() == 0 {
			return SYS
		}
		return NODE
	}}
}

// DistanceOf returns the distance between a claim's GPU, or its CPUs, and a device.
func (h Hardware) DistanceOf(claim Claim, to Location) Distance {
	r := h.rivalsOf(claim)
	return r.distance(r.self, to)
}

// share returns this rival's adapters, among those with the given indices. It gets at least one.
//
// The nearest pairs are made first, so that a GPU never loses the adapter on its own switch to a GPU that is farther away.
// No adapter serves more than an equal share of the rivals, rounded up. Among adapters at one distance, a rival takes the
// least used. Of those it takes one on the least used card, since the ports of a card share its PCIe link.
// An adapter that is left over goes to a rival that is as near to it as to its first.
func (r rivals) share(adapters []Adapter, among []int) []int {
	most := (r.count + len(among) - 1) / len(among)
	users := make([]int, len(adapters))
	cardUsers := make(map[PCIAddress]int)
	byUse := func(i, j int) int {
		return cmp.Or(users[i]-users[j], cardUsers[adapters[i].Address.card()]-cardUsers[adapters[j].Address.card()])
	}
	shares, distances := make([][]int, r.count), make([]Distance, r.count)
	give := func(rival, adapter int) {
		shares[rival] = append(shares[rival], adapter)
		users[adapter]++
		cardUsers[adapters[adapter].Address.card()]++
	}
	for distance := range UnknownDistance + 1 {
		for rival := range shares {
			if shares[rival] != nil {
				continue
			}
			choices := slices.DeleteFunc(slices.Clone(among), func(i int) bool {
				return users[i] == most || r.distance(rival, adapters[i].Location) != distance
			})
			if len(choices) > 0 {
				give(rival, slices.MinFunc(choices, byUse))
				distances[rival] = distance
			}
		}
	}
	for _, i := range among {
		taker := -1
		for rival := range shares {
			isNear := users[i] == 0 && r.distance(rival, adapters[i].Location) == distances[rival]
			if isNear && (taker < 0 || len(shares[rival]) < len(shares[taker])) {
				taker = rival
			}
		}
		if taker >= 0 {
			give(taker, i)
		}
	}
	return slices.Sorted(slices.Values(shares[r.self]))
}

// explain says why this rival has been given an adapter.
func (r rivals) explain(adapters []Adapter, given int) string {
	distance := r.distance(r.self, adapters[given].Location)
	nearer := slices.ContainsFunc(adapters, func(a Adapter) bool { return r.distance(r.self, a.Location) < distance })
	farther := slices.ContainsFunc(adapters, func(a Adapter) bool { return r.distance(r.self, a.Location) > distance })
	switch {
	case len(adapters) == 1:
		return "there is no other"
	case nearer:
		return fmt.Sprintf("the nearer adapters go to other ranks (%v)", distance)
	case farther && r.areGPUs:
		return fmt.Sprintf("nearest to its GPU (%v)", distance)
	case farther:
		return "on the NUMA node of its CPUs"
	case r.count == 1:
		return "it has the host to itself, and all adapters are equally near"
	}
	return "all adapters are equally near, so the ranks take them in turn"
}
