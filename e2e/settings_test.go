package e2e

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestASecretIsTheSameHoweverItsFileWasSaved(t *testing.T) {
	t.Parallel()
	const clean = "first line\nsecond lïne"
	windows := "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n") + "\r\n"
	little, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(windows)))
	big, _ := binary.Append(nil, binary.BigEndian, utf16.Encode([]rune(windows)))
	ways := []string{"TUTTI_SECRET=" + clean, "TUTTI_SECRET=" + windows, "\ufeffTUTTI_SECRET=" + clean, "TUTTI_SECRET=first\u00a0line \nsecond lïne"}
	for _, content := range [][]byte{[]byte("\ufeff" + clean), []byte(windows), little, big} {
		path := filepath.Join(t.TempDir(), "secret")
		must(t, os.WriteFile(path, content, 0o600))
		ways = append(ways, "TUTTI_SECRET_FILE="+path+"\r")
	}
	j := layout("a").spawn(t, "TUTTI_SECRET="+clean).init()
	address := ask(t, j[0].pid()).Ranks[0].Address
	for _, way := range ways {
		asker := start(t, way, built(t, "tutti"), "status", address)
		if asker.ended() != nil {
			t.Errorf("with %q: %s", way, asker)
		}
	}
}

// Ranks that differ on TLS refuse each other, so a job that forms has it on everywhere.
func TestMarksAroundAVariableDoNotLeaveTLSOff(t *testing.T) {
	t.Parallel()
	var j job
	for _, setting := range []string{
		"TUTTI_TLS=on", "\ufeffTUTTI_TLS=on", "TUTTI_TLS=\ufeffon\r", " TUTTI_TLS = on", "ï»¿TUTTI_TLS=on", "\xff\xfeTUTTI_TLS=on", "\u200bTUTTI_TLS=on\u200b",
	} {
		j = append(j, spawn(t, nil, setting))
	}
	j.init().do(order{Do: "sum", Count: 1})
}

func TestARuleInTheVariableTakesDurationsAsOtherSettingsDo(t *testing.T) {
	t.Parallel()
	layout("ab").spawn(t, "TUTTI_LOG=off", "TUTTI_FAULTS=tcp.delay for=2 ms nth=1; shm.delay for=2").init().do(order{Do: "sum", Count: 1})
}

func TestAFullDiskKeepsTheTracesEarlierParts(t *testing.T) {
	t.Parallel()
	need.Namespaces(t)
	// A rank's part takes 28 KiB here, so there is room for two of the four, and for some of the third.
	const ranks, room, calls = 4, "68k", 200
	dir := t.TempDir()
	holder := spawn(t, []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs -o size=` + room + ` tmpfs "$0" && exec "$1"`, dir})
	job{holder}.do(order{Do: "compute"}) // so the disk is mounted
	disk := fmt.Sprintf("/proc/%d/root%s", holder.cmd.Process.Pid, dir)

	j := layout(strings.Repeat("a", ranks+1)).spawn(t, "TUTTI_TRACE_DIR="+disk, "TUTTI_LOG=off").init()
	for range calls {
		j.do(order{Do: "sum", Count: 1})
	}
	must(t, j[ranks].cmd.Process.Kill())
	for _, survivor := range j[:ranks] {
		survivor.tell(order{Do: "sum", Count: 1})
		if survivor.hear().Err == "" {
			t.Fatal("a sum succeeded without one of its ranks")
		}
	}

	paths, _ := filepath.Glob(disk + "/*.json")
	if len(paths) != 1 {
		t.Fatalf("the traces are %v", paths)
	}
	text, err := os.ReadFile(paths[0])
	must(t, err)
	var events []struct {
		Name string
		Pid  int
	}
	must(t, json.Unmarshal(text, &events))
	sums := make(map[int]int)
	for _, event := range events {
		if event.Name == "AllReduce" {
			sums[event.Pid]++
		}
	}
	if len(sums) == 0 || len(sums) == ranks {
		t.Errorf("%d of %d parts are in %d bytes, want some to fit and some not", len(sums), ranks, len(text))
	}
	for process, count := range sums {
		if count < calls {
			t.Errorf("the part of process %d has %d of %d calls", process, count, calls)
		}
	}
}
