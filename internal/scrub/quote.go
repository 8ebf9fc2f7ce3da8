package scrub

import (
	"slices"
	"unicode/utf8"
)

// A quote is a quotation mark with the backslashes that escape it: none in plain text,
// one inside a JSON string, three inside a string inside that.
type quote struct {
	mark    byte
	escapes int
}

func (q quote) width() int { return q.escapes + 1 }

// quoteEscapes says how many of the backslashes before a mark belong to it. Each level of
// quoting doubles them all and adds one, so they are the count's trailing one bits.
func quoteEscapes(backslashes int) int {
	const deepest = 7 // bounds the kinds of quote, and so the scanner's state
	return backslashes &^ (backslashes + 1) & deepest
}

// quoteAt returns the quote at i. An apostrophe inside a word is not one.
func (sc *scanner) quoteAt(i int) (quote, bool) {
	n := sc.skip(i, `\`) - i
	mark := sc.at(i + n)
	if !oneOf(mark, quoteMarks) || quoteEscapes(n) != n || mark == '\'' && sc.wordBefore(i) && sc.wordAt(i+1) {
		return quote{}, false
	}
	return quote{mark, n}, true
}

// closerAt returns the quote at i, if what follows it could follow a quotation.
// This keeps an unterminated quote from pairing with the one that opens a later secret.
func (sc *scanner) closerAt(i int) (quote, bool) {
	q, ok := sc.quoteAt(i)
	if !ok {
		return q, false
	}
	after := i + q.width()
	c := sc.at(after)
	if c == q.mark && q.escapes == 0 {
		return q, false // doubled, as SQL and CSV escape it
	}
	return q, endsField(c) || oneOf(c, closingBrackets+quoteMarks+`\.:!?&|`) || c >= utf8.RuneSelf && !sc.wordAt(after)
}

// leavesQuoteAt reports whether a quotation around the scanner ends at i.
func (sc *scanner) leavesQuoteAt(i int) bool {
	q, ok := sc.closerAt(i)
	return ok && slices.Contains(sc.open, q)
}

// inString reports whether the scanner is in double quotes, where backslashes escape.
func (sc *scanner) inString() bool { return slices.Contains(sc.open, quote{mark: '"'}) }

// endsLineAt reports whether the line, or the quotation that stands in for it, ends at i.
func (sc *scanner) endsLineAt(i int) bool { return oneOf(sc.at(i), "\r\n") || sc.leavesQuoteAt(i) }

func (sc *scanner) lineEnd(i int) int {
	for !sc.endsLineAt(i) {
		i = sc.next(i)
	}
	return i
}

// leave forgets q, and any quote left open inside it.
func (sc *scanner) leave(q quote) {
	if depth := slices.Index(sc.open, q); depth >= 0 {
		sc.open = sc.open[:depth]
	}
}

// quoted consumes the quote at the scanner, and with it a path that it opens.
func (sc *scanner) quoted(q quote) (key string) {
	start, inside := sc.pos, sc.pos+q.width()
	switch isOpen := slices.Contains(sc.open, q); {
	case sc.leavesQuoteAt(start), isOpen && sc.wordBefore(start):
		sc.leave(q)
	case sc.holdsPath(inside):
		return sc.quotedPath(q)
	case !isOpen && !sc.wordBefore(start):
		sc.open = append(sc.open, q)
	}
	sc.pos = inside
	return ""
}

// closerOf finds the quote that closes q, on any line from i on.
func (sc *scanner) closerOf(q quote, i int) (int, bool) {
	if i < sc.unclosedBefore[q] {
		return 0, false
	}
	for ; i < len(sc.text); i = sc.next(i) {
		if c, ok := sc.closerAt(i); ok && c == q {
			return i, true
		} else if ok && c.mark == q.mark && c.escapes < q.escapes {
			break // the string that held q has ended
		}
	}
	sc.unclosedBefore[q] = i
	return 0, false
}

// replaceQuoted replaces the quotation that q opens at the scanner, whose content stops
// at end. It returns the quotedKey, if there is one.
func (sc *scanner) replaceQuoted(q quote, end int, mark string) (key string) {
	start, after := sc.pos, end
	if c, ok := sc.quoteAt(end); ok && c == q {
		after += q.width()
	}
	if q.mark != '`' && sc.followsEquals(start) {
		sc.replace(start, after, mark)
	} else {
		sc.replace(start+q.width(), end, mark)
		sc.pos = after
	}
	return sc.quotedKey(end, after)
}

// quotedKey returns the secret key that ends a quotation at end, if a value follows the
// closer. Then that closer was the key's, and the quotation had none of its own.
func (sc *scanner) quotedKey(end, afterCloser int) string {
	if key := sc.nameBefore(end); isSecret(key) && sc.fieldAt(afterCloser).explicit() {
		return key
	}
	return ""
}

func (sc *scanner) followsEquals(i int) bool {
	for oneOf(sc.at(i-1), blanks) {
		i--
	}
	return sc.at(i-1) == '='
}
