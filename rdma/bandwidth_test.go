//go:build guest

package rdma_test

import (
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

const messageSize, messages = 4 << 20, 20

// perftest returns the MiB/s of ib_write_bw over the first rail.
func perftest(b *testing.B) float64 {
	flags := []string{"-x", "1", "-F", "-s", strconv.Itoa(messageSize), "-n", strconv.Itoa(messages)}
	server := exec.Command("ib_write_bw", append(flags, "-d", "rxe0b")...)
	must(b, server.Start())
	for range 50 { // until the server listens
		output, _ := exec.Command("ib_write_bw", append(flags, "-d", "rxe0a", "127.0.0.1")...).Output()
		if row := regexp.MustCompile(`(?m)^ *\d+ +\d+ +[\d.]+ +([\d.]+)`).FindSubmatch(output); row != nil {
			speed, err := strconv.ParseFloat(string(row[1]), 64)
			must(b, err, server.Wait())
			return speed
		}
		time.Sleep(100 * time.Millisecond)
	}
	b.Fatal("ib_write_bw gave no figure", server.Process.Kill())
	return 0
}

// BenchmarkSendRecv takes turns with ib_write_bw, on one rail and in one direction, and reports medians.
// The emulator's speed drifts, so each ratio is that of one turn.
func BenchmarkSendRecv(b *testing.B) {
	id, err := tutti.NewID()
	must(b, err)
	ctx := bounded(b)
	g := derive(b, 2, func(rank int) (*tutti.Comm, error) {
		return tutti.Init(ctx, id, 2, rank, optionsOf(rank, tutti.WithRDMADevices([]string{"rxe0a", "rxe0b"}[rank]))...)
	})
	b.Run("ordinary", func(b *testing.B) { race(b, g, slices.Repeat([]byte{1}, messageSize), make([]byte, messageSize)) })
	b.Run("shareable", func(b *testing.B) { race(b, g, shareable[byte](b, messageSize), shareable[byte](b, messageSize)) })
}

func race(b *testing.B, g group, src, dst []byte) {
	ctx := bounded(b)
	ops := []tutti.Op{tutti.Send(src, 1, 0), tutti.Recv(dst, 0, 0)}
	stream := func(count int) float64 {
		began := time.Now()
		must(b, g.each(func(rank int, c *tutti.Comm) (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = c.Do(ctx, ops[rank])
			}
			return err
		})...)
		return float64(count*messageSize>>20) / time.Since(began).Seconds()
	}
	stream(1)
	before := tutti.TotalLinkStats()
	var ours, theirs, ratios []float64
	for b.Loop() {
		own, peer := stream(messages), perftest(b)
		ours, theirs, ratios = append(ours, own), append(theirs, peer), append(ratios, own/peer)
	}
	slices.Sort(ours)
	slices.Sort(theirs)
	slices.Sort(ratios)
	b.ReportMetric(ours[len(ours)/2], "tutti-MiB/s")
	b.ReportMetric(theirs[len(ours)/2], "ib_write_bw-MiB/s")
	for quartile, unit := range []string{"ratio-q1", "ratio", "ratio-q3"} {
		b.ReportMetric(ratios[len(ratios)*(quartile+1)/4], unit)
	}
	after := tutti.TotalLinkStats()
	b.ReportMetric(float64(after.BytesCopied-before.BytesCopied)/float64(after.BytesSent-before.BytesSent), "copies")
}
