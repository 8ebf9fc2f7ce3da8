package control

import (
	"math/bits"
	"testing"

	"github.com/tutti-ccl/tutti/internal/algo"
)

func TestEveryHubHearsFromLogarithmicallyManyRanks(t *testing.T) {
	for _, size := range []int{1, 2, 16, 17, 18, 33, 256, 257, 258, 273, 4097, algo.MaxRanks} {
		members := make([]int, size)
		for rank := range members {
			members[rank] = rank
		}
		direct, through := make(map[int]int), make(map[int]int)
		levels := (bits.Len(uint(size-1)) + 3) / 4
		for rank := range size {
			seat := SeatAmong(members, rank)
			if direct[seat.Hub]++; seat.Hub == rank && rank > 0 {
				direct[seat.Above[0]]++ // its relay
			}
			for _, hub := range append(seat.Above, seat.Hub) {
				through[hub]++
			}
			if len(seat.Above) >= max(levels, 1) {
				t.Fatalf("rank %d of %d goes through %v", rank, size, seat.Above)
			}
		}
		for hub, count := range direct {
			if count != comers(hub, size) || through[hub] != span(hub, size) || count > 1+(fanIn-1)*levels {
				t.Fatalf("hub %d of %d expects %d connections for %d ranks, and gets %d for %d", hub, size, comers(hub, size), span(hub, size), count, through[hub])
			}
		}
	}
}
