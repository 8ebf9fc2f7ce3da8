// Package secret holds text that must never be printed or logged. It keeps no state, and imports nothing of tutti's.
package secret

// Text is a secret. It is kept in a closure, because fmt and the encoders read unexported
// fields and follow pointers, but cannot look inside a function. The zero Text is empty.
type Text struct{ reveal func() string }

// Of hides a text.
func Of(text string) Text {
	if text == "" {
		return Text{}
	}
	return Text{func() string { return text }}
}

// IsSet reports whether the text is not empty.
func (t Text) IsSet() bool { return t.reveal != nil }

// Reveal returns the text. The caller must not keep it in a field.
func (t Text) Reveal() string {
	if t.reveal == nil {
		return ""
	}
	return t.reveal()
}
