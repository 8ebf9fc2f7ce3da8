package scrub

import (
	"slices"
	"strings"
)

var (
	secretEndings = []string{"token", "password", "secret", "credential", "authorization", "api_key", "access_key", "secret_key"}
	secretInfixes = []string{"_secret_", "_api_key", "_access_key"}
)

func isSecret(key string) bool {
	key = strings.ReplaceAll(strings.ToLower(key), "-", "_")
	return slices.ContainsFunc(secretEndings, func(s string) bool { return strings.HasSuffix(key, s) }) ||
		slices.ContainsFunc(secretInfixes, func(s string) bool { return strings.Contains(key, s) })
}

func isAuthorization(key string) bool {
	return strings.HasSuffix(strings.ToLower(key), "authorization")
}

func isFlag(key string) bool { return strings.HasPrefix(key, "-") }

// A field is what joins a key to its value.
type field struct {
	keyQuote  quote // the quote that closes the key, if any
	separator byte  // '=', ':', ' ', or 0 if nothing does
	value     int   // where the value would start
}

func (f field) explicit() bool { return f.separator == '=' || f.separator == ':' }

// fieldAt reads what follows a key that ends at i.
func (sc *scanner) fieldAt(i int) (f field) {
	gap := blanks
	if q, ok := sc.quoteAt(i); ok {
		f.keyQuote = q
		gap = whitespace // JSON may break its lines anywhere
		i += q.width()
	}
	if sc.at(i) == ']' && sc.at(sc.skip(i+1, blanks)) == '=' { // env["TOKEN"] = v
		i++
	}
	f.value = sc.skip(i, gap)
	c := sc.at(f.value)
	if !oneOf(c, "=:") {
		if f.value > i {
			f.separator = ' '
		}
		return f
	}
	i = f.value + 1
	if oneOf(sc.at(i), "=>") && oneOf(sc.at(i+1), blanks+quoteMarks) { // :=, == and =>
		i++
	}
	f.separator = c
	f.value = sc.skip(i, gap)
	if below := sc.skip(f.value, whitespace); c == ':' && oneOf(sc.at(below-1), blanks) {
		f.value = below // indented under its key, as in YAML
	}
	return f
}

// fieldOf reads what follows the key that the scanner has just passed, and reports
// whether that leads to a value.
func (sc *scanner) fieldOf(key string) (field, bool) {
	f := sc.fieldAt(sc.pos)
	if f.explicit() || f.keyQuote == (quote{}) {
		return f, f.separator != 0
	}
	// A quoted word is only a mention, unless it is a flag: ["--token", "v"].
	f.value = sc.skip(f.value, whitespace+",")
	return f, isFlag(key)
}

// secretKeyAt returns the secret key that starts at i, if "=" or ":" follows it.
func (sc *scanner) secretKeyAt(i int) (key string, separator byte) {
	key = sc.nameAt(i)
	if isSecret(key) {
		if f := sc.fieldAt(i + len(key)); f.explicit() {
			return key, f.separator
		}
	}
	return "", 0
}
