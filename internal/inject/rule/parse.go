package rule

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/tutti-ccl/tutti/internal/parse"
)

var (
	// A value runs up to the next key, so that it may hold spaces, as "2 ms" does.
	keyPattern = regexp.MustCompile(`([^ ,=]+) ?=`)
	dotPattern = regexp.MustCompile(` ?\. ?`)
)

// Parse reads rules that semicolons or line ends divide.
func Parse(text string) (rules []Rule, err error) {
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ';' || r == '\n' || r == '\r' }) {
		line = parse.Trim(line)
		if trimCommas(line) == "" {
			continue
		}
		r := parseRule(strings.Join(strings.Fields(strings.ToLower(line)), " "))
		if err := r.check(); err != nil {
			return nil, fmt.Errorf("in the rule %q: %w", line, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

// parseRule reads a line that is in lower case, with single spaces.
func parseRule(line string) (r Rule) {
	between := keyPattern.Split(line, -1)
	name, rest, _ := strings.Cut(dotPattern.ReplaceAllString(trimCommas(between[0]), "."), " ")
	r.transport, r.fault, _ = strings.Cut(trimCommas(name), ".")
	if rest != "" {
		r.bad = fmt.Sprintf("want key=value at %q", rest)
	}
	for i, key := range keyPattern.FindAllStringSubmatch(line, -1) {
		r = r.With(key[1], trimCommas(between[i+1]))
	}
	return r
}

// trimCommas removes what may stand between two keys.
// A comma within a value stays, so that "1,5" is refused and not misread.
func trimCommas(text string) string { return strings.Trim(text, ", ") }

func parseChoice(text string) (choice, error) {
	number, err := strconv.Atoi(text)
	if err != nil || number < 0 {
		return choice{true, number}, errors.New("want a number from 0")
	}
	return choice{true, number}, nil
}

func parseCode(text string) (int64, error) {
	number, err := strconv.ParseInt(text, 10, 64)
	if err != nil || number < 1 || number > 255 {
		return number, errors.New("want a number from 1 to 255")
	}
	return number, nil
}

// parseCount reads a whole number, which may have a suffix as a size does.
func parseCount(text string) (int64, error) {
	number, err := strconv.Atoi(text) // which also takes numbers that are too large for a size
	if err != nil {
		number, err = parse.Size(text)
	}
	if err != nil || number < 1 {
		return int64(number), errors.New("want a whole number from 1")
	}
	return int64(number), nil
}

func parseSeed(text string) (uint64, error) {
	seed, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0, errors.New("want a whole number")
	}
	return seed, nil
}

func parseProbability(text string) (float64, error) {
	probability, err := strconv.ParseFloat(text, 64)
	if err == nil && probability >= 0 && probability <= 1 {
		return probability, nil
	}
	return probability, errors.New("want a probability from 0 to 1")
}
