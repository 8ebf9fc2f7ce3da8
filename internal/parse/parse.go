// Package parse reads the values of settings and fault rules as people type them and editors save them.
// It keeps no state, and imports nothing of tutti's.
package parse

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Trim removes the invisible characters around a text: spaces, line ends, and
// format characters such as a byte-order mark or a space of zero width.
func Trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

// Squeeze returns a text in lower case and without any spaces, so that texts which differ only in those compare equal.
func Squeeze(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), "")) }

// Bool reads yes or no, in any of their usual spellings.
func Bool(text string) (bool, error) {
	switch Squeeze(text) {
	case "1", "t", "true", "on", "yes":
		return true, nil
	case "0", "f", "false", "off", "no":
		return false, nil
	}
	return false, errors.New("want one of 1, true, on, yes, 0, false, off, no")
}

// Duration reads Go's form of a duration, or a bare number of seconds. It refuses one below least, and caps a huge one.
func Duration(text string, least time.Duration) (time.Duration, error) {
	const most = 10_000 * time.Hour // leaves room to add and multiply
	text = Squeeze(text)
	seconds, err := strconv.ParseFloat(text, 64)
	if err == nil {
		text = strconv.FormatFloat(seconds, 'f', -1, 64) + "s"
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration < least {
		return 0, fmt.Errorf("want a duration of at least %v, such as 500ms or 3s", least)
	}
	return min(duration, most), nil
}

// Size reads a number of bytes. 1M, 1MB and 1MiB all mean 1048576.
func Size(text string) (int, error) {
	text = Squeeze(text)
	number := strings.TrimRightFunc(text, unicode.IsLetter)
	shift, known := map[string]int{
		"": 0, "b": 0, "k": 10, "kb": 10, "kib": 10, "m": 20, "mb": 20, "mib": 20, "g": 30, "gb": 30, "gib": 30,
	}[text[len(number):]]
	value, err := strconv.ParseFloat(number, 64)
	value = math.Ldexp(value, shift)
	if err != nil || !known || value < 0 || value > 1<<52 || value != math.Trunc(value) {
		return 0, errors.New("want a number of bytes, such as 4096, 64K or 1MiB")
	}
	return int(value), nil
}
