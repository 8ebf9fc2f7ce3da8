package settings

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/tutti-ccl/tutti/internal/algo/names"
	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// unbracket removes the brackets that an IPv6 address may be written in.
func unbracket(text string) string {
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		return text[1 : len(text)-1]
	}
	return text
}

func parseInt(v *int, text string, least, most int) (err error) {
	if *v, err = strconv.Atoi(strings.TrimSpace(text)); err != nil || *v < least || *v > most {
		return fmt.Errorf("want a whole number from %d to %d", least, most)
	}
	return nil
}

func parseBool(v *bool, text string) (err error) {
	*v, err = parse.Bool(text)
	return err
}

func parseDuration(v *time.Duration, text string, least time.Duration) (err error) {
	*v, err = parse.Duration(text, least)
	return err
}

// ParseSize reads a number of bytes, as a setting does.
func ParseSize(text string) (int, error) { return parse.Size(text) }

func parseLog(v *Values, text string) error {
	var level slog.Level
	switch name := parse.Squeeze(text); {
	case name == "off" || name == "none":
		level = slog.LevelError
	case name == "warning":
		level = slog.LevelWarn
	case level.UnmarshalText([]byte(name)) != nil:
		return errors.New("want one of debug, info, warn, error, off")
	}
	switch {
	case level > slog.LevelWarn:
		v.Log = slog.New(slog.DiscardHandler)
	case level == slog.LevelWarn:
		v.Log = slog.New(warningsOnly{slog.Default().Handler()})
	default:
		v.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
	}
	return nil
}

// warningsOnly keeps the library quiet in a program that logs its own progress.
type warningsOnly struct{ slog.Handler }

func (h warningsOnly) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && h.Handler.Enabled(ctx, level)
}

func checkAddress(text string, leastPort uint64) error {
	host, number, err := net.SplitHostPort(text)
	if n, bad := strconv.ParseUint(number, 10, 16); err != nil || bad != nil || host == "" || n < leastPort {
		return errors.New("want host:port, with an IPv6 address in brackets")
	}
	return nil
}

func parseJoin(v *Values, text string) error {
	v.Join = splitList(text)
	for _, address := range v.Join {
		if err := checkAddress(address, 1); err != nil {
			return err
		}
	}
	return nil
}

func parseTransports(v *Values, text string) (err error) {
	v.Transports, err = kind.ParseSet(splitList(strings.ToLower(text)))
	return err
}

// parseTLS also rules out the transports that TLS cannot cover.
func parseTLS(v *Values, text string) error {
	if err := parseBool(&v.TLS, text); err != nil || !v.TLS {
		return err
	}
	for _, k := range v.Transports.Bypasses().Kinds() {
		if !v.Transports.Has(kind.TCP) {
			return fmt.Errorf("TUTTI_TRANSPORT has %v and not tcp, and %s would cross the network in clear", k, k.Title())
		}
		v.Transports = v.Transports.Without(k)
	}
	return nil
}

func parseRendezvous(v *Values, text string) (err error) {
	v.Rendezvous = text
	v.Directory, err = directory.Parse(text)
	if v.Directory != nil || err != nil {
		return err
	}
	return checkAddress(text, 1)
}

func parseMetrics(v *Values, text string) error {
	v.Metrics = text
	if !strings.Contains(text, ":") {
		v.Metrics = "127.0.0.1:" + text
	}
	if checkAddress(v.Metrics, 1) != nil {
		return errors.New("want a port, or host:port, such as 0.0.0.0:9400 for every interface")
	}
	return nil
}

func parsePorts(v *Values, text string) error {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	var first, last int
	if parseInt(&first, from, 1, 65535) != nil || parseInt(&last, to, first, 65535) != nil {
		return errors.New("want ports from 1 to 65535, such as 20000-20100")
	}
	v.Ports.First, v.Ports.Last = uint16(first), uint16(last)
	return nil
}

func parseAdvertised(v *Values, text string) (err error) {
	if address, err := netip.ParseAddr(unbracket(text)); err == nil {
		v.Advertised = netip.AddrPortFrom(address, 0)
	} else if v.Advertised, err = netip.ParseAddrPort(text); err != nil {
		return errors.New("want an IP address, with or without a port")
	}
	return nil
}

func parseAlgorithm(v *Values, text string) error {
	switch name := strings.ToLower(text); {
	case name == "auto":
		v.Algorithm = ""
	case slices.Contains(names.All, name):
		v.Algorithm = name
	default:
		return fmt.Errorf("want auto or one of %s", strings.Join(names.All, ", "))
	}
	return nil
}

// armedByText has one set for each text, so that a rule counts its calls across all of a process's communicators.
var armedByText sync.Map

func parseFaults(v *Values, text string) error {
	rules, err := rule.Parse(text)
	if err != nil {
		return err
	}
	fresh := new(rule.Set)
	err = fresh.Arm(rules)
	set, _ := armedByText.LoadOrStore(text, fresh)
	v.Faults = set.(*rule.Set)
	return err
}
