package scrub

import "strings"

// secret replaces the value, if any, of the secret key that the scanner has just passed.
// It returns a key that it hid with the value, if that may have a value too.
func (sc *scanner) secret(key string) (hiddenKey string) {
	f, ok := sc.fieldOf(key)
	if !ok {
		return ""
	}
	sc.leave(f.keyQuote)
	sc.pos = f.value
	if _, separator := sc.secretKeyAt(sc.pos); separator == '=' && !f.explicit() && !isFlag(key) {
		return "" // "bad token HF_TOKEN=v" has one secret
	}
	if isAuthorization(key) && f.separator == ':' && sc.otherSchemeAt(sc.pos) {
		end := sc.lineEnd(sc.pos)
		sc.replace(sc.pos, end, secretMark)
		return sc.quotedKey(end, end)
	}
	start := sc.afterScheme(key, sc.pos)
	sc.pos = start
	if q, ok := sc.quoteAt(start); ok {
		return sc.quotedSecret(key, q)
	}
	if oneOf(sc.at(start), "([{") {
		sc.collection(key)
		return sc.bareSecret() // the rest of a password that only starts like a collection
	}
	hiddenKey = sc.bareSecret()
	if hiddenKey != "" {
		return hiddenKey
	}
	// In "secret token v" and "--token --password v", the first key may have had no value.
	if word := sc.nameAt(start); sc.pos == start+len(word) && (isFlag(word) || !f.explicit() && !isFlag(key)) {
		return word
	}
	return ""
}

// afterScheme skips the Bearer or Basic at i. Under any key but Authorization,
// "basic" could be the secret itself.
func (sc *scanner) afterScheme(key string, i int) int {
	scheme := sc.nameAt(i)
	end := i + len(scheme)
	if isAuthorization(key) && equalsAny(scheme, "bearer", "basic") && (endsField(sc.at(end)) || sc.leavesQuoteAt(end)) {
		return sc.skip(end, blanks)
	}
	return i
}

// otherSchemeAt reports whether a scheme such as Digest is at i. Its credential may be
// a list of parameters, so only the line's end is sure to end it.
func (sc *scanner) otherSchemeAt(i int) bool {
	scheme := sc.nameAt(i)
	if scheme == "" || equalsAny(scheme, "bearer", "basic") || !oneOf(sc.at(i+len(scheme)), blanks) {
		return false
	}
	return !strings.ContainsAny(scheme, "0123456789_.") || strings.Contains(scheme, "HMAC")
}

// bareSecret replaces the unquoted value at the scanner, if there is one.
func (sc *scanner) bareSecret() (hiddenKey string) {
	start, word := sc.pos, sc.pos
	if scheme := sc.nameAt(start); strings.EqualFold(scheme, "bearer") { // X-Auth-Token: Bearer v
		if next := sc.skip(start+len(scheme), blanks); next > start+len(scheme) && sc.at(next) != '-' {
			word = next
		}
	}
	end, hiddenKey := sc.wordEnd(word, secretWord)
	if end > start {
		sc.replace(start, end, secretMark)
	}
	return hiddenKey
}

// quotedSecret replaces the value that q opens at the scanner. With no closer, the value
// takes the rest of the line.
func (sc *scanner) quotedSecret(key string, q quote) (hiddenKey string) {
	if sc.leavesQuoteAt(sc.pos) {
		return "" // "token=" has no value
	}
	start := sc.pos + q.width()
	end, ok := sc.closerOf(q, start)
	if !ok {
		end = sc.lineEnd(start)
	}
	scheme := sc.text[start:sc.afterScheme(key, start)]
	return sc.replaceQuoted(q, end, scheme+secretMark)
}

// collection replaces each value in the array or object at the scanner, and keeps its shape.
func (sc *scanner) collection(key string) {
	// A password that starts with a bracket must not take the following lines with it.
	multiline := oneOf(sc.at(sc.pos+1), whitespace+quoteMarks+"[{")
	for depth := 0; sc.pos < len(sc.text) && !sc.leavesQuoteAt(sc.pos); {
		c := sc.at(sc.pos)
		q, isQuote := sc.quoteAt(sc.pos)
		switch {
		case oneOf(c, "([{"):
			depth++
			sc.pos++
		case oneOf(c, ")]}"):
			sc.pos++
			depth--
			if depth == 0 {
				return
			}
		case c == '\n' && !multiline:
			return
		case endsField(c), c == ':', sc.inString() && sc.escapedBreakAt(sc.pos):
			sc.pos = sc.next(sc.pos)
		case !isQuote:
			sc.bareElement(key)
		case !sc.skipMemberName(q):
			sc.quotedSecret(key, q)
		}
	}
}

func (sc *scanner) bareElement(key string) {
	start := sc.afterScheme(key, sc.pos)
	for sc.pos = start; ; sc.pos = sc.next(sc.pos) {
		if _, isQuote := sc.quoteAt(sc.pos); isQuote || endsField(sc.at(sc.pos)) || oneOf(sc.at(sc.pos), "([{}])") {
			break
		}
	}
	if sc.pos > start {
		sc.replace(start, sc.pos, secretMark)
	}
}

// skipMemberName consumes `"name":`, if that is what q opens at the scanner.
func (sc *scanner) skipMemberName(q quote) bool {
	start := sc.pos + q.width()
	f := sc.fieldAt(start + len(sc.nameAt(start)))
	if f.keyQuote != q || f.separator != ':' {
		return false
	}
	sc.pos = f.value
	return true
}
