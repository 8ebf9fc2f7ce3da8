package scrub

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode/utf8"
)

// canary stands for what must not be pasted.
const canary = "c4n4ry"

// Each form hides the canary whatever stands around it. A bare "k v" needs a word in front,
// or a dangling "token=" would take k for its value.
var plantedForms = []string{
	"HF_TOKEN=%", "password = %", "api-key:%", "secret: %", "--token %", "bad credential %", `token="a %"`, `token='a %'`,
	`{"token":"a %"}`, `{"token": ["a", "%"]}`, "Authorization: Bearer %", "-H 'authorization:basic %'",
	"/usr/%/a.so", "lib=/%", `lib="/my libs/%"`, `{"lib":"/a b/%"}`, `C:\%`, `\\host\%`, "u/.ssh/%",
}

var seeds = []string{
	"", "open", `open lib="/opt/my libs/a.so" failed;HF_TOKEN=t1`, "can't", `"`, `'`, `\`, `\"`, "token", "token=",
	`token="`, `"token":[`, "Authorization: Bearer", `{"a":"b\\"}`, `C:\a b\`, "https://a@b", "\xff\n\x00", "é/.aws/",
}

func FuzzAnyTextGivesBoundedOutput(f *testing.F) {
	for _, s := range append(seeds, plantedForms...) {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		got := Text(s)
		if len(got) > len(secretMark)*len(s) {
			t.Errorf("%q grew to %q", s, got)
		}
		if got != s && !strings.Contains(got, pathMark) && !strings.Contains(got, secretMark) {
			t.Errorf("%q became %q with no mark", s, got)
		}
		if utf8.ValidString(s) && !utf8.ValidString(got) {
			t.Errorf("%q became %q, which is not UTF-8", s, got)
		}
	})
}

func FuzzWhatIsPlantedNeverSurvives(f *testing.F) {
	for i, s := range seeds {
		for form := range plantedForms {
			f.Add(s, uint8(form), seeds[(i+form)%len(seeds)])
		}
	}
	f.Fuzz(func(t *testing.T, before string, form uint8, after string) {
		if strings.Contains(before+after, canary) {
			t.Skip()
		}
		planted := strings.ReplaceAll(plantedForms[int(form)%len(plantedForms)], "%", canary)
		s := before + " " + planted + " " + after
		if got := Text(s); strings.Contains(got, canary) {
			t.Errorf("%q became %q", s, got)
		}
	})
}

func FuzzAJSONSecretGoesAndItsNeighboursStay(f *testing.F) {
	for _, s := range seeds {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, secret string) {
		value, _ := json.Marshal(secret)
		const form = `{"a":"b","token":%,"c":["d"]}`
		check(t, []example{{strings.Replace(form, "%", string(value), 1), strings.Replace(form, "%", `"<redacted>"`, 1)}})
	})
}

// A quadratic scan of a megabyte takes minutes or hours; a linear one, a fraction of a second.
func TestAdversarialMegabytesTakeLinearTime(t *testing.T) {
	if testing.Short() {
		return // slowed as short runs are, by emulation or the race detector, it would take minutes
	}
	const size, limit = 1 << 20, time.Minute
	for _, e := range []struct{ prefix, unit string }{
		{"", "a"}, {"", "a."}, {"", "-"}, {"", " "}, {"", ",;"}, {"", "=:"}, {"", `\`}, {"", "/"}, {"", "/:"},
		{"", "/..."}, {"", `"`}, {"", `"a `}, {"", `\"a `}, {"", "a'"}, {"", `a\n`}, {"", "a/"}, {"", "http://"},
		{"", "token "}, {"", "token="}, {"", "token=\"a\n"}, {"", "token=\\\"a\n"}, {"", `"/a: b `}, {"", "lib='/a\n"},
		{"", "token=["}, {"", "token:\n"}, {"", "Authorization: Bearer "}, {"", "u/.ssh/)"}, {"", "token=:"},
		{"token", " "}, {"token:", "\n"}, {"token=", ")"}, {"token=", ":a"}, {`token="`, `\`}, {"token=[", `"a",`},
		{"/a", ":b"}, {`C:\`, `a b\`}, {`"C:\a`, `\`}, {`"/`, "a: /"},
	} {
		s := e.prefix + strings.Repeat(e.unit, size/len(e.unit))
		done := make(chan string, 1)
		go func() { done <- Text(s) }()
		select {
		case <-done:
		case <-time.After(limit):
			t.Fatalf("%q and a megabyte of %q took over %v", e.prefix, e.unit, limit)
		}
	}
}
