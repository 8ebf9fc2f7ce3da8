package settings

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/tutti-ccl/tutti/internal/parse"
)

// Environ lists the process's variables.
// The C library puts C's list in its place, since Go's is a copy from when it was loaded.
var Environ = os.Environ

// Environment is the process's variables at one moment. It holds the secret in clear, so it must not be kept in a field.
type Environment []string

// ReadEnvironment returns the variables as they are now.
func ReadEnvironment() Environment { return Environ() }

// Getenv returns a variable's present value, as [Environment.Get] does.
func Getenv(name string) string { return ReadEnvironment().Get(name) }

// CleanName returns a variable's name without the marks around it. Whatever turns an env file into variables
// leaves the file's byte-order mark on the first name, in the encoding of the file or in a garbled one.
func CleanName(name string) string {
	return strings.TrimFunc(name, func(r rune) bool { return r <= ' ' || r > unicode.MaxASCII })
}

// Get is Lookup for a caller that leaves its errors to [Load].
func (e Environment) Get(name string) string {
	value, _ := e.Lookup(name)
	return value
}

// anotherVariable matches the start of one of tutti's variables within the value of another.
var anotherVariable = regexp.MustCompile(`[\s\p{Cf}](TUTTI_[A-Z_]+)\s*=`)

// Lookup returns a variable's value, whatever invisible characters are around its name or its value.
// If the environment does not say clearly what the value is, it also returns an error, which shows no value.
func (e Environment) Lookup(name string) (value string, err error) {
	var found string // the name as it is written
	for _, entry := range e {
		written, text, _ := strings.Cut(entry, "=")
		if written == found || CleanName(written) != name {
			continue
		}
		text = parse.Trim(text)
		if value != "" && text != "" && text != value {
			return value, fmt.Errorf("%s has two values, as %+q and as %+q: "+
				"remove one, and save the env file without a byte-order mark", name, found, written)
		}
		found = written
		value = cmp.Or(text, value)
	}
	if !strings.Contains(value, "TUTTI_") {
		return value, nil
	}
	if match := anotherVariable.FindStringSubmatch(value); match != nil {
		return value, fmt.Errorf("the value of %s runs on into %s: "+
			"set each variable by itself, and check the env file's line ends", name, match[1])
	}
	return value, nil
}

// warned holds the names of the unknown variables that have been logged.
var warned sync.Map

func (e Environment) warnOfUnknown(log *slog.Logger) {
	for _, entry := range e {
		name, _, _ := strings.Cut(entry, "=")
		name = CleanName(name)
		upper := strings.ToUpper(name)
		if !strings.HasPrefix(upper, "TUTTI_") || slices.ContainsFunc(Table, func(s *Setting) bool { return s.Variable == name }) {
			continue
		}
		nearest := slices.MinFunc(Table, func(a, b *Setting) int {
			return cmp.Compare(distance(upper, a.Variable), distance(upper, b.Variable))
		})
		if _, before := warned.LoadOrStore(name, true); !before {
			log.Warn("tutti: ignoring an unknown variable", "name", name, "nearest", nearest.Variable)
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
			common[j+1] = max(above, common[j])
			if a[i] == b[j] {
				common[j+1] = diagonal + 1
			}
			diagonal = above
		}
	}
	return len(a) + len(b) - 2*common[len(b)] - start
}
