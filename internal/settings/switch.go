package settings

import (
	"errors"

	"github.com/tutti-ccl/tutti/internal/parse"
)

// Switch is the value of a setting that is on, off, or left to tutti.
type Switch uint8

// The values of a Switch.
const (
	Auto Switch = iota
	On
	Off
)

// String returns the word for the value, as a variable would have it.
func (s Switch) String() string { return [...]string{Auto: "auto", On: "on", Off: "off"}[s] }

func parseSwitch(v *Switch, text string) error {
	on, err := parse.Bool(text)
	switch {
	case parse.Squeeze(text) == "auto":
		*v = Auto
	case err != nil:
		return errors.New("want auto, on or off")
	case on:
		*v = On
	default:
		*v = Off
	}
	return nil
}
