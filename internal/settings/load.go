package settings

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Given is a value that an option gives to a setting. Any value may be a secret, if only by mistake.
type Given struct {
	Setting *Setting
	text    *secret.Text // a pointer, so that options stay comparable; nil if there is no text
}

func newGiven(s *Setting, text string) Given { return Given{s, new(secret.Of(text))} }

func (g Given) reveal() string {
	if g.text == nil {
		return ""
	}
	return g.text.Reveal()
}

// Option is what a public option holds. Its fields are unexported, so that a public type can be defined by it.
type Option struct {
	given  Given
	abort  bool
	faults *rule.Set
	value  any // of a setting that has no text
}

// GiveDevice returns the option that gives a communicator its *gpu.Device, or none if that is nil.
func GiveDevice[D any](d *D) Option {
	option := Option{given: Given{Setting: device}}
	if d != nil {
		option.value = d
	}
	return option
}

// GiveRDMASystem returns the option that puts a *verbs.System in the place of this machine's, so that a test can make up hosts.
func GiveRDMASystem(system any) Option {
	return Option{given: Given{Setting: rdmaSystem}, value: system}
}

// These settings have no variable.
var (
	device     = &Setting{Option: "WithDevice"}
	rdmaSystem = &Setting{Option: "Option"}
)

// GiveFaults returns the option that puts a set in the place of TUTTI_FAULTS.
func GiveFaults(set *rule.Set) Option { return Option{given: Given{Setting: Faults}, faults: set} }

// Give returns the option that gives a setting a value.
func Give(s *Setting, text string) Option { return Option{given: newGiven(s, text)} }

// Abort is the option that is no setting, but an argument of Shrink.
var Abort = Option{abort: true}

// Name returns the name of the function that made the option, if any did.
func (o Option) Name() string {
	switch {
	case o.abort:
		return "WithAbort"
	case o.given.Setting != nil:
		return o.given.Setting.Option
	}
	return "Option"
}

// Resolve is Load for options. If there is a parent, its values stand in for the variables.
func Resolve[O ~struct {
	given  Given
	abort  bool
	faults *rule.Set
	value  any // of a setting that has no text
}](parent *Values, options []O) (*Values, error) {
	var given []Given
	var faults *rule.Set
	var ownDevice, system any
	if parent != nil {
		given = slices.Clone(parent.texts)
		faults = parent.Faults
		ownDevice, system = parent.Device, parent.RDMASystem
	}
	for _, public := range options {
		o := Option(public)
		if o.abort {
			return nil, errors.New("WithAbort is only for Shrink")
		}
		given = append(given, o.given)
		switch o.given.Setting {
		case Faults:
			faults = o.faults
		case device:
			ownDevice = o.value
		case rdmaSystem:
			system = o.value
		}
	}
	v, err := Load(given)
	if err != nil {
		return nil, err
	}
	v.Faults = cmp.Or(faults, v.Faults)
	v.Device, v.RDMASystem = ownDevice, system
	v.Transactional = slices.ContainsFunc(given, func(g Given) bool { return g.Setting == elastic })
	if v.Transactional || parent != nil && parent.Repairable {
		v.AssumeRepairable()
	}
	return v, nil
}

// Load returns the settings in effect. An option wins over a variable, and a
// later option over an earlier one. An empty value stands for the default.
func Load(options []Given) (*Values, error) {
	v := &Values{Rank: -1, Size: -1, Silence: FixedSilence, RDMAGID: -1, SingleCopy: sys.SuitsSingleCopy()}
	environment := ReadEnvironment()
	for _, s := range Table {
		source, text, err := s.choose(environment, options)
		if err != nil {
			return nil, err
		}
		v.texts = append(v.texts, newGiven(s, text))
		text = cmp.Or(text, s.Default)
		if text == "" {
			continue
		}
		if err := s.parse(v, text); err != nil {
			if s.mayBeSecret(text) {
				return nil, fmt.Errorf("%s: %w", source, err)
			}
			return nil, fmt.Errorf("%s is %q: %w", source, text, err)
		}
	}
	v.texts[slices.Index(Table, Secret)].text = new(v.Secret) // so that a child need not read its file again
	environment.warnOfUnknown(v.Log)
	return v, nil
}

// choose returns the setting's value, and the name of the option or variable that gave it.
func (s *Setting) choose(environment Environment, options []Given) (source, text string, err error) {
	for _, option := range slices.Backward(options) {
		if option.Setting == s {
			return fmt.Sprintf("%s (%s)", s.Option, s.Variable), parse.Trim(option.reveal()), nil
		}
	}
	text, err = environment.Lookup(s.Variable)
	return s.Variable, text, err
}

// mayBeSecret reports whether a value must not be shown.
// People put the secret in place of its file's name, and passwords in URLs.
func (s *Setting) mayBeSecret(text string) bool {
	return s == Secret || s == SecretFile || strings.Contains(text, "://") && strings.ContainsAny(text, "@?")
}

// Text returns what a setting was read from, or its default. It does not show the secret, or the name of its file.
func (v *Values) Text(s *Setting) string {
	text := cmp.Or(v.texts[slices.Index(Table, s)].reveal(), s.Default)
	if text != "" && (s == Secret || s == SecretFile) {
		return "<redacted>"
	}
	return text
}
