package algo

// MaxRanks is the size of the largest communicator. Beyond it, a chunk could
// not hold an element for every rank.
const MaxRanks = 16384

// Topology is how ranks are spread over hosts, where a host is a set of ranks
// that share a board. It is the same on every rank.
type Topology struct {
	Hosts [][]int // each in rising order, and ordered by first rank
	// RanksPerCore is the greatest number of ranks per core on any machine, rounded up.
	RanksPerCore int

	hostOf, indexOf []int
	widest          int // ranks in the largest host
}

// NewTopology puts ranks that have the same label on one host.
func NewTopology[Label comparable](labels []Label, crowding int) *Topology {
	t := &Topology{RanksPerCore: max(crowding, 1), hostOf: make([]int, len(labels)), indexOf: make([]int, len(labels))}
	hosts := make(map[Label]int)
	for rank, label := range labels {
		host, seen := hosts[label]
		if !seen {
			host, hosts[label] = len(t.Hosts), len(t.Hosts)
			t.Hosts = append(t.Hosts, nil)
		}
		t.hostOf[rank], t.indexOf[rank] = host, len(t.Hosts[host])
		t.Hosts[host] = append(t.Hosts[host], rank)
		t.widest = max(t.widest, len(t.Hosts[host]))
	}
	if len(t.Hosts) > narrowLevel {
		t.RanksPerCore = 1 // here algorithms differ in their order of rounding, and bits must not depend on the cores at hand
	}
	return t
}

// Size returns the number of ranks.
func (t *Topology) Size() int { return len(t.hostOf) }

// HostOf returns the ranks that share a host with rank, itself included.
func (t *Topology) HostOf(rank int) []int { return t.Hosts[t.hostOf[rank]] }

// Index returns a rank's position within its host.
func (t *Topology) Index(rank int) int { return t.indexOf[rank] }

// flat returns the topology in which every rank is a host.
func (t *Topology) flat() *Topology { return NewTopology(UpTo(t.Size()), t.RanksPerCore) }

// UpTo returns the first n ranks.
func UpTo(n int) []int {
	list := make([]int, n)
	for i := range list {
		list[i] = i
	}
	return list
}
