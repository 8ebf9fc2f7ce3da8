package main

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestTheDemoTellsItsStoryAndLearns(t *testing.T) {
	t.Parallel()
	stdout, stderr := invoke(t, 0, "demo", "--json")
	var told struct{ Timeline []timelineEntry }
	check(t, json.Unmarshal([]byte(stdout), &told))
	var sizes []int
	for i, m := range told.Timeline {
		sizes = append(sizes, m.Workers)
		if (m.Milliseconds > 0) != (i >= 1 && i <= 4) {
			t.Errorf("%+v: each change, and nothing else, should be timed", m)
		}
	}
	if !slices.Equal(sizes, []int{4, 3, 4, 6, 5, 5}) || told.Timeline[5].Loss > told.Timeline[0].Loss/3 || stderr != "" {
		t.Errorf("got %s%s", stdout, stderr)
	}
}

func TestTheDemoFailsOnWeightsThatDiffer(t *testing.T) {
	after := func(steps ...uint64) update {
		m := newModel()
		for _, step := range steps {
			m.descend(new(m.share(step, 0, 1)))
		}
		return update{Step: 2, Weights: m.Weights[:]}
	}
	for want, results := range map[string][]update{
		"":                  {after(0, 1), after(0, 1)},
		"different weights": {after(0, 1), after(0, 0)},
		"away from":         {after(0, 1, 1), after(0, 1, 1)},
	} {
		if _, err := compare(results); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestRespawnReplacesTheExamplesKilledWorker(t *testing.T) {
	t.Parallel()
	example := filepath.Join(t.TempDir(), "fit")
	if output, err := command(t, "go", "build", "-buildvcs=false", "-o", example, "../../examples/elastic").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	stdout, stderr := invoke(t, 0, "run", "-n", "4", "--elastic", "--respawn", "--", example)
	if strings.Count(stdout, "y = 3.00x + 2.00") != 4 || stderr != "tutti: rank 0: signal: killed; it is replaced\n" {
		t.Errorf("got %s%s", stdout, stderr)
	}
}

func TestAnElasticJobOutlastsAFailureAndEndsAsItsLastRankDoes(t *testing.T) {
	t.Parallel()
	// Longer than the grace that an ordinary job's ranks get.
	stdout, stderr := invoke(t, 0, "run", "-n", "2", "--elastic", "--", "sh", "-c", `[ $TUTTI_RANK = 0 ] && exit 3; sleep 1.5; echo done`)
	if stdout != "[1] done\n" || !strings.Contains(stderr, "rank 0: exit status 3; the others go on") {
		t.Errorf("got %s%s", stdout, stderr)
	}
	// One rank leaves, the next fails and is replaced, and the last fails.
	stdout, _ = invoke(t, 4, "run", "-n", "3", "--elastic", "--respawn", "--", "sh", "-c",
		`case $TUTTI_RANK in 0) ;; 1) sleep 0.5; exit 3;; 2) sleep 2; exit 4;; *) echo newcomer;; esac`)
	if stdout != "[1] newcomer\n" {
		t.Errorf("got %q", stdout)
	}
	_, stderr = invoke(t, 3, "run", "-n", "2", "--elastic", "--respawn", "--", "sh", "-c", `exit 3`)
	if n := strings.Count(stderr, "replaced"); n > 4 {
		t.Errorf("a program that always fails was replaced %d times", n)
	}
}
