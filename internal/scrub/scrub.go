// Package scrub makes diagnostics safe to paste, by taking paths and secrets out of them.
//
// A scanner makes one pass over the text. The files key.go and secret.go recognise secrets, path.go recognises paths,
// and quote.go and word.go find where a value ends. The package keeps no state, and imports nothing of tutti's.
package scrub

import "strings"

const (
	pathMark   = "<path>"
	secretMark = "<redacted>"
)

// Text returns s with each path replaced by <path> and each secret's value by <redacted>.
// The text around them is kept byte for byte, valid UTF-8 or not. It runs in linear time.
//
// A path starts with a slash, two backslashes, or a drive letter and either slash, or has
// /.ssh/ or /.aws/ inside. A secret is what follows a key such as HF_TOKEN, --api-key or
// "password"; an Authorization header keeps its Bearer or Basic. A replaced value in quotes
// may hold spaces. It loses its quotes after "key=", and keeps them anywhere else.
func Text(s string) string {
	sc := scanner{text: s, unclosedBefore: map[quote]int{}}
	for sc.pos < len(s) {
		// A key that was hidden as part of one value may still have a value of its own.
		for key := sc.step(); isSecret(key); {
			key = sc.secret(key)
		}
	}
	sc.out.WriteString(s[sc.copied:])
	return sc.out.String()
}

// A scanner makes one pass over a text. To stay linear, whatever looks far ahead either
// consumes what it saw or remembers that there was nothing to find.
type scanner struct {
	text   string
	pos    int
	out    strings.Builder
	copied int // out accounts for text[:copied]

	open           []quote       // the quotes around pos, outermost first
	unclosedBefore map[quote]int // how far each quote is known to have no closer
	publicBefore   int           // how far the text is known to name no private directory
}

// step consumes a token. If that ends in what may be a key, step returns the key.
func (sc *scanner) step() (key string) {
	start := sc.pos
	if q, ok := sc.quoteAt(start); ok {
		return sc.quoted(q)
	}
	if sc.pathAt(start) {
		return sc.barePath()
	}
	key = sc.nameAt(start)
	if key != "" {
		sc.pos += len(key)
		return key
	}
	if sc.at(start) == '\n' {
		sc.open = sc.open[:0] // a stray quote confuses one line at most
	}
	sc.pos = sc.next(start)
	return ""
}

// replace writes mark in place of text[from:to], and goes on from there.
func (sc *scanner) replace(from, to int, mark string) {
	sc.out.WriteString(sc.text[sc.copied:from])
	sc.out.WriteString(mark)
	sc.copied = to
	sc.pos = to
}
