package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
)

// These works hold AllReduce against what the machine or the network allows, and not against peers.
var (
	memoryWork    = work{"memory", "shm", 2}
	shapedWork    = work{"shaped", "tcp", 2 * clusterHosts}
	delayedWork   = work{"delayed", "tcp", 2 * clusterHosts}
	quantizedWork = work{"quantized", "tcp", 2}
	launchWork    = work{"launch", "shm", 64}
)

const (
	largeBytes     = 128 << 20
	smallBytes     = 8
	quantizedBytes = 32 << 20

	ourBFloat16  = us + " bfloat16"
	ourEightBits = us + " at 8 bits"
	ourFourBits  = us + " at 4 bits"
	plainCopy    = baseline + " copy"
	plainStream  = baseline + " TCP stream"
	plainEcho    = baseline + " TCP round trip"
)

func limitContenders(w work, hosts *cluster) []contender {
	allReduce := func(size int, about string, flags ...string) []string {
		return append([]string{cached("tutti"), "bench", "--sizes", strconv.Itoa(size), "--duration", about, "--json"}, flags...)
	}
	large, about := strconv.Itoa(largeBytes), (10 * *duration).String() // a call takes 10 ms or more
	switch ranks := w.Ranks / clusterHosts; w {
	case shapedWork:
		return []contender{
			{name: us, command: hosts.launch(ranks, allReduce(largeBytes, about)...)},
			{name: plainStream, command: hosts.launch(1, cached("limits"), "stream", large, about)},
		}
	case quantizedWork:
		return []contender{
			{name: us, command: hosts.launch(1, allReduce(quantizedBytes, about)...)},
			{name: ourEightBits, command: hosts.launch(1, allReduce(quantizedBytes, about, "--quantized", "8")...)},
			{name: ourFourBits, command: hosts.launch(1, allReduce(quantizedBytes, about, "--quantized", "4")...)},
		}
	case delayedWork:
		return []contender{
			{name: us, command: hosts.launch(ranks, allReduce(smallBytes, about)...)},
			{name: plainEcho, command: hosts.launch(1, cached("limits"), "echo", strconv.Itoa(smallBytes), about)},
		}
	}
	ranks := strconv.Itoa(w.Ranks)
	return []contender{
		{name: us, command: allReduce(largeBytes, about, "-n", ranks, "--transport", w.Transport)},
		{name: plainCopy, command: []string{cached("tutti"), "run", "-n", ranks, cached("limits"), "copy", large, about}},
		{name: ourBFloat16, command: allReduce(largeBytes, about, "-n", ranks, "--transport", w.Transport, "--type", "bfloat16")},
	}
}

// printLimit writes Markdown: each contender's time, and the ratios that the work is about.
func (t *table) printLimit() {
	row := func(label, format string, cell func(time func(name string) float64) float64) {
		fmt.Printf("| %s |", label)
		for _, summary := range []func([]float64) float64{median, slices.Min[[]float64]} {
			fmt.Printf(" "+format+" |", cell(func(name string) float64 {
				if t.Microseconds[name] == nil {
					return math.NaN() // -peers left it out
				}
				return summary(t.Microseconds[name][0])
			}))
		}
		fmt.Println()
	}
	type times = func(string) float64
	hosts := fmt.Sprintf("%d hosts of %d ranks", clusterHosts, t.Work.Ranks/clusterHosts)
	fmt.Printf("\n| %s | by medians | by best turns |\n| --- | ---: | ---: |\n", map[string]string{
		"memory":    fmt.Sprintf("AllReduce of %s, %d ranks", sizeName(t.Bytes[0]), t.Work.Ranks),
		"shaped":    fmt.Sprintf("AllReduce of %s, %s, %g Gbit/s", sizeName(t.Bytes[0]), hosts, linkRate/1e9),
		"delayed":   fmt.Sprintf("AllReduce of %s, %s, %d ms apart", sizeName(t.Bytes[0]), hosts, linkDelay),
		"quantized": fmt.Sprintf("AllReduce of %s, 2 hosts of 1 rank, %g Gbit/s", sizeName(t.Bytes[0]), linkRate/1e9),
		"launch":    fmt.Sprintf("from launch to the first AllReduce, %d processes", t.Work.Ranks),
	}[t.Work.Collective])
	for _, name := range t.Names {
		row(name, "%.1f ms", func(time times) float64 { return time(name) / 1e3 })
	}
	switch t.Work {
	case memoryWork:
		row("float32 over a copy", "%.2f", func(time times) float64 { return time(us) / time(plainCopy) })
		row("bfloat16 over float32", "%.2f", func(time times) float64 { return time(ourBFloat16) / time(us) })
	case shapedWork:
		// Each of H hosts must send, and receive, 2(H-1)/H of the buffer.
		least := 2 * float64(t.Bytes[0]) * (clusterHosts - 1) / clusterHosts * 8 / linkRate * 1e6
		row("share of the line rate, of which headers take 4.4%", "%.1f%%", func(time times) float64 { return 100 * least / time(us) })
		row("share of a plain stream's speed", "%.1f%%", func(time times) float64 { return 100 * time(plainStream) / time(us) })
	case quantizedWork:
		row("speed-up at 8 bits", "%.2f", func(time times) float64 { return time(us) / time(ourEightBits) })
		row("speed-up at 4 bits", "%.2f", func(time times) float64 { return time(us) / time(ourFourBits) })
	case delayedWork:
		row("round trips", "%.2f", func(time times) float64 { return time(us) / time(plainEcho) })
	default:
		row("tutti over the fastest peer", "%.2f", func(time times) float64 {
			fastest := math.Inf(1)
			for _, name := range t.Names[1:] {
				fastest = min(fastest, time(name))
			}
			return time(us) / fastest
		})
	}
}
