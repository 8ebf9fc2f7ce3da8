package topo

// MaxRanks is the size of the largest communicator. Beyond it, a chunk could not hold an element for every rank.
const MaxRanks = 16384

// Topology says how the ranks of a communicator are spread over hosts. A host is a set of ranks that share a staging buffer.
// The topology is the same on every rank, and does not change once it is made.
type Topology struct {
	// Hosts lists the ranks of each host in rising order. The hosts are ordered by their first rank.
	Hosts [][]int
	// RanksPerCore is the greatest number of ranks per core on any machine, rounded up.
	RanksPerCore int

	hostIndex, localRank []int // by rank
	maxLocalRanks        int
}

// New returns the topology in which the ranks that have the same label are on one host. There is a label for each rank.
func New[Label comparable](labels []Label, ranksPerCore int) *Topology {
	t := &Topology{
		RanksPerCore: max(ranksPerCore, 1),
		hostIndex:    make([]int, len(labels)),
		localRank:    make([]int, len(labels)),
	}
	hosts := make(map[Label]int)
	for rank, label := range labels {
		host, seen := hosts[label]
		if !seen {
			host = len(t.Hosts)
			hosts[label] = host
			t.Hosts = append(t.Hosts, nil)
		}
		t.hostIndex[rank] = host
		t.localRank[rank] = len(t.Hosts[host])
		t.Hosts[host] = append(t.Hosts[host], rank)
		t.maxLocalRanks = max(t.maxLocalRanks, len(t.Hosts[host]))
	}
	return t
}

// Size returns the number of ranks.
func (t *Topology) Size() int { return len(t.hostIndex) }

// MaxLocalRanks returns the number of ranks on the largest host.
func (t *Topology) MaxLocalRanks() int { return t.maxLocalRanks }

// HostOf returns the ranks that share a host with rank, including rank itself.
func (t *Topology) HostOf(rank int) []int { return t.Hosts[t.hostIndex[rank]] }

// HostIndex returns the position in Hosts of a rank's host.
func (t *Topology) HostIndex(rank int) int { return t.hostIndex[rank] }

// Index returns a rank's local rank, which is its position within its host.
func (t *Topology) Index(rank int) int { return t.localRank[rank] }

// AllRanks returns the ranks of a communicator of that size, in rising order.
func AllRanks(size int) []int {
	ranks := make([]int, size)
	for i := range ranks {
		ranks[i] = i
	}
	return ranks
}
