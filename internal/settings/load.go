package settings

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
)

// Given is a value that an option gives to a setting.
type Given struct {
	Setting *Setting
	Text    string
}

// Load returns the settings in effect. An option wins over a variable, and a
// later option over an earlier one. An empty value stands for the default.
func Load(options []Given) (*Values, error) {
	v := &Values{Rank: -1, Size: -1}
	for _, s := range Table {
		source, text := s.Variable, os.Getenv(s.Variable)
		for _, option := range options {
			if option.Setting == s {
				source, text = fmt.Sprintf("%s (%s)", s.Option, s.Variable), option.Text
			}
		}
		if text = cmp.Or(strings.TrimSpace(text), s.Default); text == "" {
			continue
		}
		if err := s.parse(v, text); err != nil {
			return nil, fmt.Errorf("%s is %q: %w", source, text, err)
		}
	}
	warnOfUnknown(v)
	return v, nil
}

var warned sync.Map

func warnOfUnknown(v *Values) {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		upper := strings.ToUpper(name)
		if !strings.HasPrefix(upper, "TUTTI_") {
			continue
		}
		nearest := slices.MinFunc(Table, func(a, b *Setting) int {
			return cmp.Compare(distance(upper, a.Variable), distance(upper, b.Variable))
		})
		if nearest.Variable == name {
			continue
		}
		if _, before := warned.LoadOrStore(name, true); !before {
			v.Log.Warn("tutti: ignoring an unknown variable", "name", name, "nearest", nearest.Variable)
		}
	}
}

// distance counts the insertions and deletions that turn a into b, less the
// length of their common start, which favours a name that was cut short.
func distance(a, b string) int {
	start := 0
	for start < min(len(a), len(b)) && a[start] == b[start] {
		start++
	}
	common := make([]int, len(b)+1) // lengths of the longest common subsequences
	for i := range len(a) {
		diagonal := 0
		for j := range len(b) {
			above := common[j+1]
			if common[j+1] = max(above, common[j]); a[i] == b[j] {
				common[j+1] = diagonal + 1
			}
			diagonal = above
		}
	}
	return len(a) + len(b) - 2*common[len(b)] - start
}
