package main

import (
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

func TestEveryCollectiveIsTimedWithNoWrongValue(t *testing.T) {
	t.Parallel()
	types := slices.Sorted(maps.Keys(elementTypes))
	turn := 0 // there are more runs than types, so each gets one
	for _, transport := range []string{"shm", "tcp"} {
		for _, name := range slices.Sorted(maps.Keys(collectives)) {
			typ := types[turn%len(types)]
			turn++
			t.Run(name+" "+typ+" "+transport, func(t *testing.T) {
				stdout, stderr := invoke(t, 0, "bench", name, "-n", "3", "--type", typ, "--transport", transport,
					"--sizes", "0,24,3K,1.5M", "--duration", "1ms", "--json")
				var got report
				check(t, json.Unmarshal([]byte(stdout), &got))
				sizes := []int{0, 24, 3 << 10, 3 << 19}
				if name == "barrier" {
					sizes = sizes[:1]
				}
				if got.Collective != name || got.Type != typ || got.Ranks != 3 || len(got.Results) != len(sizes) || stderr != "" {
					t.Fatalf("got %s%s", stdout, stderr)
				}
				for i, r := range got.Results {
					if r.Wrong != 0 || r.Bytes != sizes[i] || r.Count*elementTypes[typ].size != r.Bytes || r.Microseconds <= 0 ||
						math.Abs(r.AlgorithmGBps*r.Microseconds*1e3-float64(r.Bytes)) > 0.01 {
						t.Errorf("for %d bytes, got %+v", sizes[i], r)
					}
					if name == "allreduce" && math.Abs(r.BusGBps-r.AlgorithmGBps*4/3) > 1e-9 {
						t.Errorf("got %+v, want a bus bandwidth of 2(n-1)/n times the algorithm's", r)
					}
				}
			})
		}
	}
}

func TestOtherKindsOfCallAreTimedWithNoWrongValue(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{
		"allreduce --shareable --rewrite", "broadcast --shareable",
		"allreduce --transport tcp --quantized 4", "reducescatter --transport tcp --quantized 8 --type bfloat16",
	} {
		stdout, _ := invoke(t, 0, strings.Fields("bench -n 3 --sizes 0,24,300K --duration 1ms --json "+flags)...)
		if strings.Count(stdout, `"wrong":0}`) != 3 {
			t.Errorf("with %q, got %s", flags, stdout)
		}
	}
}

func TestBareBenchPrintsASweepInColumns(t *testing.T) {
	t.Parallel()
	stdout, _ := invoke(t, 0, "bench")
	lines := slices.Collect(strings.Lines(stdout))
	if len(lines) != 7 || lines[0] != "# allreduce, 2 ranks, float32, cpu\n" ||
		strings.Join(strings.Fields(lines[1]), " ") != "# size (B) count time (us) algbw (GB/s) busbw (GB/s) wrong" {
		t.Fatalf("got\n%s", stdout)
	}
	for _, line := range lines[2:] {
		if columns := strings.Fields(line); len(columns) != 6 || columns[5] != "0" || len(line) != len(lines[1]) {
			t.Errorf("got the row %q", line)
		}
	}
}

func TestUnderALauncherOnlyRankZeroReports(t *testing.T) {
	args := []string{"run", "-n", "3", "--", built, "bench", "All_Gather", "--sizes", "12", "--duration", "1ms", "--json"}
	stdout, stderr := invoke(t, 0, args...)
	if !strings.HasPrefix(stdout, `[0] {"collective":"allgather","ranks":3,`) || strings.Count(stdout, "\n") != 1 || stderr != "" {
		t.Errorf("got %s%s", stdout, stderr)
	}
	if _, stderr := invoke(t, 1, append(args, "-n", "2")...); !strings.Contains(stderr, "-n is 2, but the launcher started 3 ranks") {
		t.Errorf("with another -n, got %s", stderr)
	}
}

func TestPlantedWrongValuesAreCounted(t *testing.T) {
	id, err := tutti.NewID(tutti.WithInterfaces("lo"))
	check(t, err)
	comm, err := tutti.Init(t.Context(), id, 1, 0, tutti.WithInterfaces("lo"))
	check(t, err)
	defer func() { check(t, comm.Close()) }()
	for name, c := range collectives {
		if c.source == nil || c.keptByRoot { // a lone rank gets nothing from itself
			continue
		}
		b, err := newBench(name, benchFlags{ranks: 1, sizes: []string{"4000"}, typ: "float32", commonFlags: commonFlags{deviceName: "cpu", duration: 1}})
		check(t, err)
		b.comm = comm
		trial, err := b.newTrial(4000)
		check(t, err)
		trial.buffers = [2]*buffer{{host: trial.dst}, {host: trial.src}}
		trial.makeOps()
		_, err = trial.time(t.Context(), 1, trial.ops)
		check(t, err)
		right := trial.wrong()
		for _, at := range []int{0, 1, 4 * period, 3999} { // the first two are in one element
			trial.dst[at] ^= 1
		}
		planted := trial.wrong()
		clear(trial.dst)
		if untouched := trial.wrong(); right != 0 || planted != 3 || untouched != 1000 {
			t.Errorf("%s: counted %d, %d and %d wrong values, want 0, 3 and 1000", name, right, planted, untouched)
		}
	}
}

func TestATransferIsTimedWithNoWrongBlock(t *testing.T) {
	t.Parallel()
	for flags, want := range map[string]string{"": "pull ordinary shm", "--shareable --push": "push shareable shm", "--transport tcp": "pull ordinary tcp"} {
		stdout, _ := invoke(t, 0, strings.Fields("bench transfer --block 1001 --blocks 300 --duration 1ms --json "+flags)...)
		var got transferReport
		check(t, json.Unmarshal([]byte(stdout), &got))
		if got.Direction+" "+got.Memory+" "+got.Transport != want || got.Wrong != 0 || math.Abs(got.BytesPerSecond*got.Microseconds/1e6-300300) > 1 {
			t.Errorf("with %q, got %s", flags, stdout)
		}
	}
	cache := make([]byte, 3*20)
	fillBlocks(cache, 20, 1)
	if wrong := wrongBlocks(cache, 20, transfer.Blocks{Dst: []int{0, 1, 2}, Src: []int{0, 2, 1}}); wrong != 2 {
		t.Errorf("%d of two misplaced blocks are counted", wrong)
	}
}
