package p2p

import "testing"

func TestAnIndexHasShortChainsAndKeepsTheOrderOfEachKey(t *testing.T) {
	const keys = 30_000
	for _, stride := range []uint64{1, 1 << 16, 1 << 40} {
		var x index
		all := make([]Message, 2*keys)
		for i := range all {
			x.put(uint64(i%keys)*stride, &all[i])
		}
		searched := 0 // if every message were looked for at the end of its chain
		for _, chain := range append(x.buckets, x.few) {
			length := 0
			for m := chain.head; m != nil; m = m.next {
				length++
			}
			searched += length * length
		}
		if searched > 5*len(all) {
			t.Errorf("with tags %d apart, finding %d messages takes %d steps", stride, len(all), searched)
		}
		for i := keys - 1; i >= 0; i-- {
			key := uint64(i) * stride
			if x.take(key) != &all[i] || x.take(key) != &all[keys+i] || x.take(key) != nil {
				t.Fatalf("the messages of key %d did not come back in order", key)
			}
		}
		refill := func() {
			for i := range all {
				x.put(uint64(i), &all[i])
			}
			for i := range all {
				x.take(uint64(i))
			}
		}
		if allocations := testing.AllocsPerRun(1, refill); allocations > 0 || x.count != 0 {
			t.Errorf("using it again made %v allocations, and left %d messages", allocations, x.count)
		}
	}
}
