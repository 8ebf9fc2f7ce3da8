package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
)

// titles names the operations that all peers have.
var titles = map[string]string{
	"allreduce": "AllReduce", "broadcast": "Broadcast", "reduce": "Reduce", "allgather": "AllGather",
	"reducescatter": "ReduceScatter", "alltoall": "AllToAll", "sendrecv": "Send/Recv",
	"shareable": "AllReduce, shareable", "rewritten": "AllReduce, rewritten",
}

func allWorks() []work {
	works := []work{
		{"shareable", "shm", 2}, {"rewritten", "shm", 2},
		{"allreduce", "shm", 2}, {"allreduce", "shm", 8}, {"allreduce", "tcp", 2}, {"allreduce", "tcp", 4},
	}
	for _, transport := range []string{"shm", "tcp"} {
		for _, name := range strings.Fields("broadcast reduce allgather reducescatter alltoall sendrecv") {
			works = append(works, work{name, transport, 2}, work{name, transport, 4})
		}
	}
	return works
}

// load reads what -json printed. Runs may be joined end to end, and a work's last table then takes the place of its first.
func load(path string) (tables []*table, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for decoder := json.NewDecoder(file); ; {
		t := new(table)
		if err = decoder.Decode(t); errors.Is(err, io.EOF) && tables != nil {
			return tables, nil
		}
		if err == nil && !t.whole() {
			err = fmt.Errorf("the table of %v lacks times", t.Work)
		}
		if err != nil {
			return nil, fmt.Errorf("%s is not from -json: %w", path, err)
		}
		if i := slices.IndexFunc(tables, func(old *table) bool { return old.Work == t.Work }); i >= 0 {
			tables[i] = t
		} else {
			tables = append(tables, t)
		}
	}
}

func (t *table) whole() bool {
	return len(t.Bytes) > 0 && len(t.Names) > 0 && !slices.ContainsFunc(t.Names, func(name string) bool {
		times := t.Microseconds[name]
		return len(times) != len(t.Bytes) || slices.ContainsFunc(times, func(turns []float64) bool { return len(turns) == 0 })
	})
}

// races returns the tables in which peers ran an operation at as many sizes as in the first such, so that they share columns.
func races(tables []*table) (list []*table) {
	for _, t := range tables {
		if titles[t.Work.Collective] != "" && len(t.Names) > 1 && (list == nil || len(t.Bytes) == len(list[0].Bytes)) {
			list = append(list, t)
		}
	}
	return list
}

func (t *table) ratios(summary func([]float64) float64) (ratios []float64) {
	for size := range t.Bytes {
		ratios = append(ratios, t.ratio(size, summary))
	}
	return ratios
}

func geometricMean(values []float64) float64 {
	sum := 0.0
	for _, x := range values {
		sum += math.Log(x)
	}
	return math.Exp(sum / float64(len(values)))
}

// printSummary writes Markdown, with one row of ratios for each table.
func printSummary(tables []*table) {
	tables = races(tables)
	if len(tables) < 2 {
		return
	}
	fmt.Print("\n| fastest peer's median over tutti's | ranks |")
	for _, size := range tables[0].Bytes {
		fmt.Printf(" %s |", sizeName(size))
	}
	fmt.Printf(" geometric mean | worst | both, by best turns |\n| --- |%s\n", strings.Repeat(" ---: |", len(tables[0].Bytes)+4))
	for _, t := range tables {
		fmt.Printf("| %s, %s | %d |", titles[t.Work.Collective], t.Work.Transport, t.Work.Ranks)
		medians, best := t.ratios(median), t.ratios(slices.Min[[]float64])
		for _, ratio := range medians {
			fmt.Printf(" %.2f |", ratio)
		}
		fmt.Printf(" %.2f | %.2f | %.2f, %.2f |\n", geometricMean(medians), slices.Min(medians), geometricMean(best), slices.Min(best))
	}
}
