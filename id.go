package tutti

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/parse"
)

// ID lets ranks find each other, once. It holds a secret, so whoever has it can
// take part: fmt, slog and JSON show only its first 8 bytes, which are random. Pass it
// between processes as its bytes or through [ID.MarshalText].
//
// fmt calls no method of an unexported field, and would print all its bytes. So
// in a struct that may be printed, keep an ID in an exported field.
type ID [128]byte

// NewID makes an ID for [Init]. This process, which need not be a rank, then
// serves the ranks' rendezvous in the background. It may exit once any rank's
// Init has returned. An ID that no rank uses expires.
func NewID(opts ...Option) (ID, error) {
	id, err := communicator.NewID(createOptions(opts))
	return ID(id), err
}

// MarshalText returns the whole ID, secret included, in letters and digits that are safe in a URL.
func (id ID) MarshalText() ([]byte, error) {
	return base64.RawURLEncoding.AppendEncode(nil, id[:]), nil
}

// UnmarshalText reads what MarshalText wrote, with or without space around it.
func (id *ID) UnmarshalText(text []byte) error {
	trimmed := parse.Trim(string(text))
	if strings.HasPrefix(trimmed, bootstrap.RedactedIDPrefix) {
		return failure.Invalid("UnmarshalText", errors.New("this ID was printed or put in JSON, which leaves out its secret: "+
			"send the result of ID.MarshalText, or the ID's bytes"))
	}
	raw, err := base64.RawURLEncoding.DecodeString(trimmed)
	if err != nil || len(raw) != len(id) {
		return failure.Invalid("UnmarshalText", errors.New("the text is not one that ID.MarshalText wrote"))
	}
	copy(id[:], raw)
	return nil
}

// MarshalJSON returns what String does, because slog logs a struct that holds an ID as JSON.
// To send an ID in JSON, put the result of [ID.MarshalText] in a string. Package json reads such a string into an ID.
func (id ID) MarshalJSON() ([]byte, error) {
	if id == (ID{}) { // it has no secret, and so can be read back
		text, _ := id.MarshalText() // cannot fail
		return json.Marshal(string(text))
	}
	return json.Marshal(id.String())
}

// String identifies the ID without its secret.
func (id ID) String() string { return bootstrap.ID(id).String() }

// Format prints what String returns, whatever the verb.
func (id ID) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte(id.String())) }

// LogValue logs what String returns.
func (id ID) LogValue() slog.Value { return slog.StringValue(id.String()) }
