// Package surface compares what tutti exports with the lists in api/, for tests.
//
// A list has a line for each thing that a user may rely on, so a compatible change only adds lines.
package surface

import (
	"errors"
	"flag"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"
)

var record = flag.Bool("record", false, "add what is new to the lists in api/")

// Check fails the test unless a list has exactly the present lines. With -record it adds new ones, but never drops one.
func Check(t testing.TB, list string, present []string) {
	t.Helper()
	text, err := os.ReadFile(list)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	present = slices.Compact(slices.Sorted(slices.Values(present)))
	if lost := without(recorded, present); lost != "" {
		t.Fatalf("incompatible with %s, of which these are gone or changed:\n%s", list, lost)
	}
	switch added := without(present, recorded); {
	case added == "":
	case !*record:
		t.Errorf("%s lacks these; to support them for good, run api/record.sh:\n%s", list, added)
	default:
		if err := os.WriteFile(list, []byte(strings.Join(present, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

// without returns the lines that are not among others, as one text.
func without(lines, others []string) string {
	rest := slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
	return strings.Join(rest, "\n")
}
