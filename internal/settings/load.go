package settings

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// Given is a value that an option gives to a setting.
type Given struct {
	Setting *Setting
	Text    string
}

// Option is what a public option holds. Its fields are hidden, so that a public type can be defined by it.
type Option struct {
	given  Given
	abort  bool
	faults *inject.Set
	device *gpu.Device
}

// GiveDevice returns the option that gives a communicator its GPU, or none.
func GiveDevice(d *gpu.Device) Option { return Option{given: Given{Setting: device}, device: d} }

// device is a setting that has no variable.
var device = &Setting{Option: "WithDevice"}

// GiveFaults returns the option that puts a set in the place of TUTTI_FAULTS.
func GiveFaults(set *inject.Set) Option { return Option{given: Given{Setting: Faults}, faults: set} }

// Give returns the option that gives a setting a value.
func Give(s *Setting, text string) Option { return Option{given: Given{s, text}} }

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
	faults *inject.Set
	device *gpu.Device
}](parent *Values, options []O) (*Values, error) {
	var given []Given
	var faults *inject.Set
	var own *gpu.Device
	if parent != nil {
		given, faults, own = slices.Clone(parent.texts), parent.Faults, parent.Device
	}
	for _, o := range options {
		if Option(o).abort {
			return nil, errors.New("WithAbort is only for Shrink")
		}
		if given = append(given, Option(o).given); Option(o).given.Setting == Faults {
			faults = Option(o).faults
		} else if Option(o).given.Setting == device {
			own = Option(o).device
		}
	}
	v, err := Load(given)
	if err == nil {
		v.Faults, v.Device = cmp.Or(faults, v.Faults), own
		if parent != nil && parent.Repairable || slices.ContainsFunc(given, func(g Given) bool { return g.Setting == repairable }) {
			v.AssumeRepairable()
		}
	}
	return v, err
}

// Load returns the settings in effect. An option wins over a variable, and a
// later option over an earlier one. An empty value stands for the default.
func Load(options []Given) (*Values, error) {
	v := &Values{Rank: -1, Size: -1, Silence: FixedSilence, Rails: verbs.Choice{GID: -1}, SingleCopy: sys.SuitsSingleCopy()}
	for _, s := range Table {
		source, text := s.Variable, Getenv(s.Variable)
		for _, option := range options {
			if option.Setting == s {
				source, text = fmt.Sprintf("%s (%s)", s.Option, s.Variable), option.Text
			}
		}
		v.texts = append(v.texts, Given{s, text})
		if text = cmp.Or(strings.TrimSpace(text), s.Default); text == "" {
			continue
		}
		if err := s.parse(v, text); err != nil {
			if strings.Contains(text, "://") && strings.ContainsAny(text, "@?") { // it may hold a password
				return nil, fmt.Errorf("%s: %w", source, err)
			}
			return nil, fmt.Errorf("%s is %q: %w", source, text, err)
		}
	}
	v.texts[slices.Index(Table, Secret)].Text = v.Secret.Reveal() // so that a child need not read its file again
	warnOfUnknown(v)
	return v, nil
}

// Text returns what a setting was read from, or its default.
func (v *Values) Text(s *Setting) string {
	return cmp.Or(strings.TrimSpace(v.texts[slices.Index(Table, s)].Text), s.Default)
}

var warned sync.Map

func warnOfUnknown(v *Values) {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		upper := strings.ToUpper(name)
		if !strings.HasPrefix(upper, "TUTTI_") {
			continue
		}
		nearest := slices.MinFunc(Table, func(a, b *Setting) int {
			return cmp.Compare(distance(upper, a.Variable), distance(upper, b.Variable))
		})
		if nearest.Variable == name {
			continue
		}
		if _, before := warned.LoadOrStore(name, true); !before {
			v.Log.Warn("tutti: ignoring an unknown variable", "name", name, "nearest", nearest.Variable)
		}
	}
}

// distance counts the insertions and deletions that turn a into b, less the
// length of their common start, which favours a name that was cut short.
func distance(a, b string) int {
	start := 0
	for start < min(len(a), len(b)) && a[start] == b[start] {
		start++
	}
	common := make([]int, len(b)+1) // lengths of the longest common subsequences
	for i := range len(a) {
		diagonal := 0
		for j := range len(b) {
			above := common[j+1]
			if common[j+1] = max(above, common[j]); a[i] == b[j] {
				common[j+1] = diagonal + 1
			}
			diagonal = above
		}
	}
	return len(a) + len(b) - 2*common[len(b)] - start
}
