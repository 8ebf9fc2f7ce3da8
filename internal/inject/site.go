package inject

import (
	"errors"
	"log/slog"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// ErrInjected is the error of a call that a fault has struck.
var ErrInjected = errors.New("injected fault")

// Site is one rank's use of a set of rules.
type Site struct {
	Set  *rule.Set // nil if the rank obeys none
	Rank int
	Log  *slog.Logger
}

// sending counts a frame or a round, and returns what strikes it. If that will pass by itself, wake is called when it has.
func (s Site) sending(transport kind.Kind, peer int, wake func()) rule.Strike {
	strike := s.Set.Consult(rule.Call{Transport: transport, Rank: s.Rank, Peer: peer}, s.Log)
	if d := strike.Duration(); d > 0 {
		time.AfterFunc(d, wake)
	}
	return strike
}

// refusal counts an attempt to connect, and returns ErrInjected if that is to fail.
func (s Site) refusal(transport kind.Kind, peer, rail int) error {
	call := rule.Call{Transport: transport, Fault: rule.Refuse, Rank: s.Rank, Peer: peer, Rail: rail}
	if s.Set.Consult(call, s.Log).Fault != "" {
		return ErrInjected
	}
	return nil
}
