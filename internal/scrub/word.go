package scrub

// joiners may tie one field to the next with no space, as in a URL's query.
const joiners = "&|?:([{"

// A wordKind says which rules end a value that has no quotes.
type wordKind int

const (
	secretWord wordKind = iota // holds any punctuation, as a password may
	pathWord
)

// wordEnd finds the end of the unquoted value at start, short of trailing punctuation and
// of brackets that it did not open. If it runs into a secret key, it ends with that key
// and returns it, since the key's value may reach further than a word does.
func (sc *scanner) wordEnd(start int, kind wordKind) (end int, key string) {
	escapes := sc.inString() && (kind == secretWord || !sc.literalBackslashesAt(start))
	windows := kind == pathWord && sc.windowsRootAt(start)
	end, depth := start, 0
	for i := start; ; {
		c, next := sc.at(i), sc.next(i)
		q, isQuote := sc.quoteAt(i)
		switch name := sc.nameAt(i); {
		case c == ' ' && windows && sc.directoryGoesOn(i, escapes):
		case c == ' ' && kind == pathWord && !windows && sc.escapedSpaceAt(i):
		case endsField(c), sc.leavesQuoteAt(i), escapes && sc.escapedBreakAt(i):
			return end, ""
		case kind == pathWord && (isQuote || depth == 0 && oneOf(c, closingBrackets)):
			return end, ""
		case oneOf(c, joiners) && sc.startsField(next, kind):
			return end, ""
		case name != "":
			next = i + len(name)
			end = next
			// "/run/secret: no such file" names a file, not a key.
			if key, separator := sc.secretKeyAt(i); separator == '=' || separator == ':' && kind == secretWord {
				return end, key
			}
		case isQuote && oneOf(sc.at(i-1), "=:"+openingBrackets): // bad token lib="a b"
			if closer, ok := sc.closerOf(q, next); ok {
				next = closer + q.width()
				end = next
				if key := sc.quotedKey(closer, end); key != "" {
					return end, key
				}
			}
		case oneOf(c, openingBrackets):
			end = next
			depth++
		case oneOf(c, closingBrackets):
			if depth > 0 {
				end = next
				depth--
			}
		case isQuote, oneOf(c, ".:"), kind == pathWord && oneOf(c, "!?"):
			// Part of the value only if more follows.
		default:
			end = next
		}
		i = next
	}
}

// startsField reports whether, after a joiner, another field starts at i.
// Only a secret key ends a secret, which may itself look like "a&b=c".
func (sc *scanner) startsField(i int, kind wordKind) bool {
	if key, _ := sc.secretKeyAt(i); key != "" {
		return true
	}
	name := sc.nameAt(i)
	return kind == pathWord && name != "" && sc.at(i+len(name)) == '='
}
