package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

func TestSavedRunsAreJoinedAndDrawn(t *testing.T) {
	dir := t.TempDir()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	var file bytes.Buffer
	for _, peer := range []float64{1, 7} {
		for _, w := range allWorks() {
			tab := &table{Work: w, Microseconds: make(map[string][][]float64)}
			check(tab.add(us, []result{{Bytes: 8, Microseconds: 4}}))
			check(tab.add("MPICH", []result{{Bytes: 8, Microseconds: peer}}))
			check(json.NewEncoder(&file).Encode(tab))
		}
	}
	path := filepath.Join(dir, "run.json")
	check(os.WriteFile(path, file.Bytes(), 0o644))
	tables, err := load(path)
	check(err)
	if len(tables) != len(allWorks()) {
		t.Errorf("%d tables, want one for each work", len(tables))
	}
	check(drawCharts(dir, tables))
	for _, name := range []string{"allreduce.svg", "ratios.svg"} {
		chart, err := os.ReadFile(filepath.Join(dir, name))
		check(err)
		if !bytes.Contains(chart, []byte(">1.75<")) {
			t.Errorf("%s does not show the later run's ratio", name)
		}
	}

	check(os.WriteFile(path, []byte(`{"Bytes":[8],"Names":["tutti"]}`), 0o644))
	if _, err := load(path); err == nil {
		t.Error("a table without times was accepted")
	}
}
