package main

import (
	"fmt"
	"slices"
)

// The work "bare" holds AllReduce on ordinary buffers against a C program that has no checks, and so shows what is left to gain.

const (
	bareProgram = baseline + " C program"
	ourRelease  = us + " release"
)

var bareWork = work{"bare", "shm", 2}

func installBare() error {
	return command("gcc", "-O3", "-march=native", "-Wall", "-o", cached("bare"), "peers/bare.c")
}

func bareContender(flags ...string) contender {
	return contender{name: bareProgram, command: append([]string{cached("bare"), *sizeList, fmt.Sprint(duration.Seconds())}, flags...)}
}

func bareContenders() []contender {
	ours := work{"allreduce", "shm", 2}.tuttiBench()
	list := []contender{ours, bareContender()}
	if *release != "" {
		list = append(list, contender{name: ourRelease, command: slices.Concat([]string{*release}, ours.command[1:])})
	}
	return list
}

// printGaps adds to a table of times how far tutti is behind the bare program, and how much of the release's gap it has closed.
func (t *table) printGaps() {
	if t.Microseconds[bareProgram] == nil {
		return
	}
	for _, s := range summaries {
		time := func(name string, size int) float64 { return s.of(t.Microseconds[name][size]) }
		t.row("tutti over bare, "+s.name, func(size int) string { return fmt.Sprintf("%.2f", time(us, size)/time(bareProgram, size)) })
		if t.Microseconds[ourRelease] != nil {
			t.row("gap closed, "+s.name, func(size int) string {
				old := time(ourRelease, size)
				return fmt.Sprintf("%.0f%%", 100*(old-time(us, size))/(old-time(bareProgram, size)))
			})
		}
	}
}
