package main

import "testing"

func TestRatioComparesMediansWithTheFastestPeer(t *testing.T) {
	tab := &table{Microseconds: make(map[string][][]float64)}
	for name, times := range map[string][]float64{us: {2, 100, 1}, "a": {9, 8, 0.1}, "b": {6, 6, 7}, fake: {1, 0.5, 0.2}} {
		for _, time := range times {
			if err := tab.add(name, []result{{Bytes: 8, Microseconds: time}}); err != nil {
				t.Fatal(err)
			}
		}
	}
	if got := tab.ratio(0, median); got != 3 {
		t.Errorf("ratio %v, want 3", got)
	}
	if got := tab.overFake(0); got != 4 {
		t.Errorf("tutti over fake is %v, want 4", got)
	}
	if tab.add("a", []result{{Bytes: 8, Wrong: 1}}) == nil || tab.add("a", []result{{Bytes: 16}}) == nil {
		t.Error("a wrong result or another size was accepted")
	}
}
