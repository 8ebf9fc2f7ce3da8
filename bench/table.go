package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// table holds the times of one kind of work.
type table struct {
	Work         work
	Names        []string // of the contenders, in the order of their turns
	Bytes        []int
	Microseconds map[string][][]float64 // by contender, size and repeat
}

// add records one turn of a contender.
func (t *table) add(name string, results []result) error {
	var sizes []int
	for _, r := range results {
		sizes = append(sizes, r.Bytes)
		if r.Wrong > 0 {
			return fmt.Errorf("%d wrong values at %d bytes", r.Wrong, r.Bytes)
		}
	}
	if t.Bytes == nil {
		t.Bytes = sizes
	}
	if !slices.Equal(sizes, t.Bytes) {
		return fmt.Errorf("it timed the sizes %v, and %s timed %v", sizes, us, t.Bytes)
	}
	if t.Microseconds[name] == nil {
		t.Names = append(t.Names, name)
		t.Microseconds[name] = make([][]float64, len(sizes))
	}
	for i, r := range results {
		t.Microseconds[name][i] = append(t.Microseconds[name][i], r.Microseconds)
	}
	return nil
}

func median(times []float64) float64 {
	times = slices.Sorted(slices.Values(times))
	return (times[(len(times)-1)/2] + times[len(times)/2]) / 2
}

// peers returns the names of the contenders that tutti races with.
func (t *table) peers() []string {
	return slices.DeleteFunc(slices.Clone(t.Names), func(name string) bool { return name == us || name == fake || name == bareProgram })
}

// ratio is the fastest peer's time over tutti's, with each one's turns summed up in the same way.
func (t *table) ratio(size int, summary func([]float64) float64) float64 {
	fastest := math.Inf(1)
	for _, name := range t.peers() {
		fastest = min(fastest, summary(t.Microseconds[name][size]))
	}
	return fastest / summary(t.Microseconds[us][size])
}

// overFake is tutti's median time over that of the back end that does nothing.
func (t *table) overFake(size int) float64 {
	return median(t.Microseconds[us][size]) / median(t.Microseconds[fake][size])
}

// print writes the table as Markdown.
func (t *table) print() {
	switch t.Work.Collective {
	case "transfer":
		t.printTransfers()
	case memoryWork.Collective, shapedWork.Collective, delayedWork.Collective, quantizedWork.Collective, launchWork.Collective:
		t.printLimit()
	default:
		t.printTimes()
	}
}

// summaries are the ways to sum up a contender's turns. Where a hypervisor moves the cores nearer and further, times have two
// modes, and a median may fall in either.
var summaries = []struct {
	name string
	of   func([]float64) float64
}{{"medians", median}, {"best turns", slices.Min[[]float64]}}

func (t *table) row(label string, cell func(size int) string) {
	fmt.Printf("| %-28s |", label)
	for size := range t.Bytes {
		fmt.Printf(" %9s |", cell(size))
	}
	fmt.Println()
}

func (t *table) printTimes() {
	fmt.Printf("\n%s over %s, %d ranks\n\n", t.Work.Collective, t.Work.Transport, t.Work.Ranks)
	t.row("µs", func(size int) string { return sizeName(t.Bytes[size]) })
	t.row("---", func(int) string { return "---:" })
	for _, name := range t.Names {
		t.row(name, func(size int) string { return threeDigits(median(t.Microseconds[name][size])) })
	}
	if slices.Contains(t.Names, fake) {
		t.row("tutti over fake", func(size int) string { return fmt.Sprintf("%.2f", t.overFake(size)) })
	}
	t.printGaps()
	if len(t.peers()) == 0 || t.Work == bareWork {
		return
	}
	var verdicts []string
	for _, s := range summaries {
		ratios := t.ratios(s.of)
		t.row("ratio of "+s.name, func(size int) string { return fmt.Sprintf("%.2f", ratios[size]) })
		verdicts = append(verdicts, fmt.Sprintf("Of %s: geometric mean %.2f, worst %.2f.", s.name, geometricMean(ratios), slices.Min(ratios)))
	}
	fmt.Printf("\n%s\n", strings.Join(verdicts, " "))
}

func threeDigits(x float64) string {
	return fmt.Sprintf("%.*f", min(2, max(0, 2-int(math.Floor(math.Log10(x))))), x)
}

func sizeName(bytes int) string {
	units := strings.Fields("B KiB MiB GiB")
	for ; len(units) > 1 && bytes >= 1024 && bytes%1024 == 0; units = units[1:] {
		bytes /= 1024
	}
	return fmt.Sprint(bytes, " ", units[0])
}
