package scrub

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	blanks          = " \t"
	whitespace      = " \t\r\n"
	slashes         = `/\`
	quoteMarks      = "\"'`"
	openingBrackets = "([{<"
	closingBrackets = ")]}>"
)

func oneOf(c byte, set string) bool { return strings.IndexByte(set, c) >= 0 }

func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }

func isWordRune(r rune) bool { return r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r) }

// endsField reports whether c ends anything that is not in quotes.
func endsField(c byte) bool { return oneOf(c, whitespace+",;\x00\v\f") }

// at returns the byte at i. Beyond either end, the text reads as line breaks.
func (sc *scanner) at(i int) byte {
	if i < 0 || i >= len(sc.text) {
		return '\n'
	}
	return sc.text[i]
}

// skip returns the first position from i on whose byte is not in set.
func (sc *scanner) skip(i int, set string) int {
	for i < len(sc.text) && oneOf(sc.text[i], set) {
		i++
	}
	return i
}

func (sc *scanner) wordAt(i int) bool {
	r, _ := utf8.DecodeRuneInString(sc.text[i:])
	return isWordRune(r)
}

func (sc *scanner) wordBefore(i int) bool {
	r, _ := utf8.DecodeLastRuneInString(sc.text[:i])
	return isWordRune(r) && !sc.escapedBreakAt(i-2)
}

// escapedBreakAt reports whether a line break or tab is spelled at i, as a JSON string would.
func (sc *scanner) escapedBreakAt(i int) bool { return sc.at(i) == '\\' && oneOf(sc.at(i+1), "nrt") }

// next steps over a rune, a quote, an escaped break, or backslashes that escape each other.
func (sc *scanner) next(i int) int {
	if q, ok := sc.quoteAt(i); ok {
		return i + q.width()
	}
	if sc.escapedBreakAt(i) {
		return i + 2
	}
	if run := sc.skip(i, `\`) - i; run > 1 {
		if oneOf(sc.at(i+run), quoteMarks) {
			return i + run - quoteEscapes(run)
		}
		return i + run - run%2
	}
	_, size := utf8.DecodeRuneInString(sc.text[i:])
	return i + size
}

// nameAt returns the name that starts at i, if any: words, hyphens and inner dots.
func (sc *scanner) nameAt(i int) string {
	end := i
	for sc.wordAt(end) || sc.at(end) == '-' || sc.at(end) == '.' && end > i && sc.wordAt(end+1) {
		end = sc.next(end)
	}
	return sc.text[i:end]
}

// nameBefore returns the name that ends at i, if any.
func (sc *scanner) nameBefore(i int) string {
	rest := strings.TrimRightFunc(sc.text[:i], func(r rune) bool { return isWordRune(r) || r == '-' })
	return sc.text[len(rest):i]
}

func equalsAny(word string, choices ...string) bool {
	for _, choice := range choices {
		if strings.EqualFold(word, choice) {
			return true
		}
	}
	return false
}
