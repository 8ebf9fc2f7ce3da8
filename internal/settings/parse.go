package settings

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"
)

func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// squeeze removes the differences of case and spacing.
func squeeze(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), "")) }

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

func parseBool(v *bool, text string) error {
	switch squeeze(text) {
	case "1", "true", "on", "yes":
		*v = true
	case "0", "false", "off", "no":
		*v = false
	default:
		return errors.New("want one of 1, true, on, yes, 0, false, off, no")
	}
	return nil
}

// parseDuration reads a bare number as seconds.
func parseDuration(v *time.Duration, text string, least time.Duration) (err error) {
	const most = 10_000 * time.Hour // leaves room to add and multiply
	if *v, err = time.ParseDuration(squeeze(text)); err != nil {
		if _, err = strconv.ParseFloat(squeeze(text), 64); err == nil {
			*v, err = time.ParseDuration(squeeze(text) + "s")
		}
	}
	if err != nil || *v < least {
		return fmt.Errorf("want a duration of at least %v, such as 500ms or 3s", least)
	}
	*v = min(*v, most)
	return nil
}

// ParseSize reads a number of bytes. 1M, 1MB and 1MiB all mean 1048576.
func ParseSize(text string) (int, error) {
	text = squeeze(text)
	number := strings.TrimRightFunc(text, unicode.IsLetter)
	shift, known := map[string]int{
		"": 0, "b": 0, "k": 10, "kb": 10, "kib": 10, "m": 20, "mb": 20, "mib": 20, "g": 30, "gb": 30, "gib": 30,
	}[text[len(number):]]
	value, err := strconv.ParseFloat(number, 64)
	if value = math.Ldexp(value, shift); err != nil || !known || value < 0 || value > 1<<52 || value != math.Trunc(value) {
		return 0, errors.New("want a number of bytes, such as 4096, 64K or 1MiB")
	}
	return int(value), nil
}

func parseLog(v *Values, text string) error {
	var level slog.Level
	switch name := squeeze(text); {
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
