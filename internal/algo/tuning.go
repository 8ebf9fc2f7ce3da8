package algo

import (
	"cmp"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// Tuning holds the settings that shape plans. It is the same on every rank.
type Tuning struct {
	Algorithm    string // one of names.All, which is forced on the collectives that have it; or empty
	ChunkSize    int    // an upper bound in bytes, or 0
	Reproducible bool   // every reduction combines the ranks' inputs in one step, in rank order
	SingleCopy   bool   // the ranks of a host can read large messages from each other's buffers
	SomeLackGPUs bool   // some ranks have a GPU, and some have none
}

// TuningOf settles the tuning from the settings of all ranks, or says which of them conflict.
// Every rank has the same peer table, so all get the same result with no further agreement.
func TuningOf(peers topo.PeerTable) (Tuning, error) {
	tuning := Tuning{Reproducible: peers[0].Reproducible, SingleCopy: true}
	for rank := range peers {
		peer := &peers[rank]
		if peer.Reproducible != tuning.Reproducible {
			return tuning, fmt.Errorf("TUTTI_REPRODUCIBLE is %v on rank 0 (%s) and %v on rank %d (%s)",
				tuning.Reproducible, peers[0].Name, peer.Reproducible, rank, peer.Name)
		}
		tuning.SingleCopy = tuning.SingleCopy && peer.SingleCopy
		tuning.SomeLackGPUs = tuning.SomeLackGPUs || (len(peer.GPU) > 0) != (len(peers[0].GPU) > 0)
		// The lowest rank that sets one of these decides.
		tuning.Algorithm = cmp.Or(tuning.Algorithm, peer.Algorithm)
		tuning.ChunkSize = cmp.Or(tuning.ChunkSize, peer.ChunkSize)
	}
	return tuning, nil
}
