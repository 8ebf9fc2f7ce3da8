package sys

import (
	"os"
	"path/filepath"
	"testing"
)

func TestQuotaIsTheTightestOnThePath(t *testing.T) {
	root := t.TempDir()
	for name, text := range map[string]string{
		"pod/cpu.max":                     "150000 100000\n",
		"pod/rank/cpu.max":                "max 100000\n",
		"cpu,cpuacct/a/cpu.cfs_quota_us":  "50000\n",
		"cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
		"cpu,cpuacct/cpu.cfs_quota_us":    "-1\n",
	} {
		name = filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for membership, want := range map[string]int{
		"0::/pod/rank\n":                  1500,
		"3:cpuset:/a\n2:cpu,cpuacct:/a\n": 500,
		"2:cpu,cpuacct:/\n0::/\n":         0,
	} {
		if got, _ := quotaUnder(root, membership); got != want {
			t.Errorf("%q: %d millicores, want %d", membership, got, want)
		}
	}
}
