package scrub

import "strings"

var privateDirectories = []string{"/.ssh/", "/.aws/", `\.ssh\`, `\.aws\`, `/.ssh\/`, `/.aws\/`}

// pathAt reports whether a path starts at i.
func (sc *scanner) pathAt(i int) bool {
	return sc.mayStartPath(i) && sc.rootAt(i) && !sc.addressAt(i) || sc.privateAt(i)
}

// mayStartPath is false in the middle of "read/write", "../lib" and "(a+b)/2".
func (sc *scanner) mayStartPath(i int) bool {
	if sc.at(i-2) == '-' && oneOf(sc.at(i-1), "IL") && !sc.wordBefore(i-2) { // -I/usr/include
		return true
	}
	if strings.HasSuffix(sc.text[:i], "...") { // loading.../usr/lib
		return !oneOf(sc.at(i-4), slashes+".")
	}
	return !sc.wordBefore(i) && !oneOf(sc.at(i-1), slashes+".~)}%")
}

// rootAt reports whether the text at i starts as an absolute path does. Slashes alone do not.
func (sc *scanner) rootAt(i int) bool {
	if sc.driveAt(i) {
		return true
	}
	if sc.at(i) != '/' && (sc.at(i) != '\\' || !oneOf(sc.at(i+1), slashes)) { // JSON may write / as \/
		return false
	}
	c := sc.at(sc.skip(i, slashes+"."))
	return !endsField(c) && !oneOf(c, closingBrackets+quoteMarks+":")
}

func (sc *scanner) driveAt(i int) bool {
	if !isLetter(sc.at(i)) || sc.at(i+1) != ':' || !oneOf(sc.at(i+2), slashes) {
		return false
	}
	q, _ := sc.quoteAt(i + 2)
	return q.escapes == 0
}

func (sc *scanner) windowsRootAt(i int) bool {
	return sc.driveAt(i) || strings.HasPrefix(sc.text[i:], `\\`)
}

// literalBackslashesAt reports whether a Windows path starts at i with its backslashes
// not doubled, so that those in C:\new\ escape nothing.
func (sc *scanner) literalBackslashesAt(i int) bool {
	return sc.windowsRootAt(i) && sc.skip(i+2, `\`) <= i+3
}

// addressAt reports whether the slashes at i are those of a network URL with no password.
func (sc *scanner) addressAt(i int) bool {
	if sc.at(i-1) != ':' || !strings.HasPrefix(sc.text[i:], "//") ||
		!equalsAny(sc.nameBefore(i-1), "http", "https", "tcp", "udp") {
		return false
	}
	for i += 2; !endsField(sc.at(i)) && sc.at(i) != '/'; i++ {
		if sc.at(i) == '@' {
			return false
		}
	}
	return true
}

// privateAt reports whether the word from i on passes through a directory of credentials.
func (sc *scanner) privateAt(i int) bool {
	if i < sc.publicBefore {
		return false
	}
	end := i
	for !sc.endsStretchAt(end) && !oneOf(sc.at(end), blanks) && (!sc.inString() || !sc.escapedBreakAt(end)) {
		end = sc.next(end)
	}
	if indexPrivate(sc.text[i:end]) >= 0 {
		return true
	}
	sc.publicBefore = end
	return false
}

// endsStretchAt reports whether i holds punctuation that no relative path is taken to cross.
func (sc *scanner) endsStretchAt(i int) bool {
	_, isQuote := sc.quoteAt(i)
	c := sc.at(i)
	return isQuote || endsField(c) && c != ' ' || oneOf(c, openingBrackets+closingBrackets+"=:")
}

func indexPrivate(s string) int {
	for _, directory := range privateDirectories {
		if i := strings.Index(s, directory); i >= 0 {
			return i
		}
	}
	return -1
}

// directoryGoesOn reports whether the space at i is inside a Windows directory's name, as
// in C:\Program Files (x86)\NVIDIA: a backslash then follows within two words.
func (sc *scanner) directoryGoesOn(i int, escapes bool) bool {
	for range 2 {
		start := sc.skip(i+1, "(")
		name := sc.nameAt(start)
		if name == "" || isSecret(name) {
			return false
		}
		i = sc.skip(start+len(name), ")")
		if sc.at(i) != ' ' {
			_, isQuote := sc.quoteAt(i)
			return sc.at(i) == '\\' && !isQuote && (!escapes || !sc.escapedBreakAt(i))
		}
	}
	return false
}

// escapedSpaceAt reports whether the space at i is inside a path as a shell writes it: /my\ libs.
func (sc *scanner) escapedSpaceAt(i int) bool {
	name := sc.nameAt(i + 1)
	return sc.at(i-1) == '\\' && name != "" && !isSecret(name)
}

// barePath replaces the unquoted path at the scanner.
func (sc *scanner) barePath() (key string) {
	end, key := sc.wordEnd(sc.pos, pathWord)
	sc.replace(sc.pos, end, pathMark)
	return key
}

// holdsPath reports whether the quotation whose content starts at i is a path,
// as opposed to a sentence that may mention one.
func (sc *scanner) holdsPath(i int) bool {
	if sc.rootAt(i) {
		return true
	}
	end := i
	for !sc.endsStretchAt(end) {
		end = sc.next(end)
	}
	private := indexPrivate(sc.text[i:end])
	if private < 0 {
		return false
	}
	// Nothing shows where a relative path with spaces starts, so it starts at the quote,
	// unless the text reads as "open a/.ssh/b: denied".
	word := i + strings.LastIndexByte(sc.text[i:i+private], ' ') + 1
	return word == i || !sc.rootAt(word) && sc.at(word) != '~' && !sc.messageAt(end)
}

// quotedPath replaces the path that q opens at the scanner.
func (sc *scanner) quotedPath(q quote) (key string) {
	start := sc.pos + q.width()
	literal := q.escapes == 0 && sc.literalBackslashesAt(start)
	for end := start; ; {
		if c, ok := sc.closerAt(end); ok && c == q || sc.endsLineAt(end) {
			return sc.replaceQuoted(q, end, pathMark)
		}
		if sc.messageAt(end) {
			sc.replace(start, end, pathMark)
			sc.leave(q)
			sc.open = append(sc.open, q)
			return ""
		}
		if literal && sc.at(end) == '\\' {
			end = sc.skip(end, `\`)
		} else {
			end = sc.next(end)
		}
	}
}

// messageAt reports whether a quoted path gives way to prose at i: "/a/b: no such file".
func (sc *scanner) messageAt(i int) bool {
	if sc.at(i) != ':' || sc.at(i+1) != ' ' || isSecret(sc.nameBefore(i)) {
		return false
	}
	word := sc.nameAt(i + 2)
	return word != "" && !oneOf(sc.at(i+2+len(word)), slashes)
}
