package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

const (
	transferBlock  = 16 << 10
	transferBlocks = 16384
	transferBytes  = transferBlock * transferBlocks
	baseline       = "plain" // begins the name of each contender that tutti is measured against
)

var transferWorks = []work{{"transfer", "shm", 2}, {"transfer", "tcp", 2}}

func transferContenders(transport string) []contender {
	block, blocks := strconv.Itoa(transferBlock), strconv.Itoa(transferBlocks)
	least := (4 * *duration).String()
	ours := func(name string, flags ...string) contender {
		return contender{name: us + " " + name, environment: []string{"TUTTI_IFACE=lo"}, command: append([]string{
			cached("tutti"), "bench", "transfer", "--block", block, "--blocks", blocks,
			"--transport", transport, "--duration", least, "--json",
		}, flags...)}
	}
	plain := func(name string, parts int) contender {
		return contender{name: baseline + " " + name, command: []string{cached("blocks"), strconv.Itoa(parts), block, blocks, least}}
	}
	ucx := func(test, transports string) contender {
		return contender{"ucx_perftest " + test, []string{"UCX_TLS=" + transports, "UCX_NET_DEVICES=lo"},
			[]string{"bash", "peers/ucx.sh", cached("ucx/bin/ucx_perftest"), test, block, blocks}}
	}
	if transport == "shm" {
		return []contender{
			ours("pull, shareable", "--shareable"), ours("push, shareable", "--shareable", "--push"),
			ours("pull, ordinary"), ours("push, ordinary", "--push"), plain("copy", 0), ucx("ucp_get", "sm,self"), ucx("ucp_put_bw", "sm,self"),
		}
	}
	list := []contender{ours("pull"), ours("push", "--push")}
	for _, parts := range []int{4, 16, 64, 1024} {
		list = append(list, plain(fmt.Sprint("writev of ", parts), parts))
	}
	return append(list, ucx("ucp_get", "tcp,self"), ucx("ucp_put_bw", "tcp,self"))
}

// printTransfers writes Markdown, with each contender's speed as a share of the fastest baseline's.
func (t *table) printTransfers() {
	share := func(name string, summary func([]float64) float64) float64 {
		var plain []float64
		for _, other := range t.Names {
			if strings.HasPrefix(other, baseline) {
				plain = append(plain, summary(t.Microseconds[other][0]))
			}
		}
		if plain == nil {
			return math.NaN()
		}
		return 100 * slices.Min(plain) / summary(t.Microseconds[name][0])
	}
	fmt.Printf("\n| over %s | GB/s | of plain, by medians | by best turns |\n| --- | ---: | ---: | ---: |\n", t.Work.Transport)
	for _, name := range t.Names {
		rate := transferBytes / median(t.Microseconds[name][0]) / 1e3
		fmt.Printf("| %s | %.2f | %.0f%% | %.0f%% |\n", name, rate, share(name, median), share(name, slices.Min[[]float64]))
	}
}
