package main

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"time"
)

// gauges are what must stay level. Slack is the rise that chance may explain: links are made as plans need them.
var gauges = [...]struct {
	name  string
	slack int
	read  func() int
}{
	{"live heap, KiB", 2 << 10, liveHeap},
	{"resident, KiB", 16 << 10, resident},
	{"shared mappings", 8, func() int { list, _ := os.ReadFile("/proc/self/maps"); return bytes.Count(list, []byte("memfd:")) }},
	{"descriptors", 12, func() int { list, _ := os.ReadDir("/proc/self/fd"); return len(list) }},
	{"goroutines", 12, runtime.NumGoroutine},
}

type usage [len(gauges)]int

func measure() (u usage) {
	for i, g := range gauges {
		u[i] = g.read()
	}
	return u
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc >> 10)
}

func resident() int {
	var size, pages int
	statm, _ := os.ReadFile("/proc/self/statm")
	_, _ = fmt.Sscan(string(statm), &size, &pages)
	return pages * os.Getpagesize() >> 10
}

// sample is the least that each survivor held during one calm. A leak raises that, and work in progress does not.
type sample struct {
	at    time.Duration
	least [survivors]usage
}

func (s *sample) add(survivor int, u usage) {
	if s.least[survivor] == (usage{}) {
		s.least[survivor] = u
	}
	for i := range u {
		s.least[survivor][i] = min(s.least[survivor][i], u[i])
	}
}

// checkLevel compares the medians of the first and last thirds of the run.
func (j *job) checkLevel() error {
	third := len(j.samples) / 3
	if third < 2 {
		fmt.Println("\nThe run was too short to judge growth.")
		return nil
	}
	for survivor := range survivors {
		for i, g := range gauges {
			median := func(samples []sample) int {
				var values []int
				for _, s := range samples {
					values = append(values, s.least[survivor][i])
				}
				slices.Sort(values)
				return values[len(values)/2]
			}
			if early, late := median(j.samples[:third]), median(j.samples[len(j.samples)-third:]); late > early+g.slack {
				return fmt.Errorf("worker %d grew from %d to %d in %s", survivor, early, late, g.name)
			}
		}
	}
	fmt.Println("\nAll of these stayed level.")
	return nil
}

// printSummary writes Markdown.
func (j *job) printSummary() {
	fmt.Printf("\n| in %v, over all workers | count |\n| --- | ---: |\n", time.Since(j.began).Round(time.Second))
	for _, name := range slices.Sorted(maps.Keys(j.counts)) {
		fmt.Printf("| %s | %d |\n", name, j.counts[name])
	}
	fmt.Printf("\nThe slowest step took %v, stops included. The most that a worker which is never killed held:\n\n| after |",
		j.slowestStep.Round(time.Millisecond))
	rule := "| ---: |"
	for _, g := range gauges {
		fmt.Printf(" %s |", g.name)
		rule += " ---: |"
	}
	fmt.Printf("\n%s\n", rule)
	rows := min(len(j.samples), 9)
	for row := range rows {
		s := j.samples[row*(len(j.samples)-1)/max(rows-1, 1)]
		fmt.Printf("| %v |", s.at.Round(time.Second))
		for i := range gauges {
			fmt.Printf(" %d |", slices.MaxFunc(s.least[:], func(a, b usage) int { return a[i] - b[i] })[i])
		}
		fmt.Println()
	}
}
