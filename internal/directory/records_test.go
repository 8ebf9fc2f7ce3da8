package directory

import (
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/secret"
)

func recordsIn(t *testing.T, dir, job, key string, isLocal bool) *Records {
	r, err := OpenRecords(&url.URL{Scheme: "file", Path: dir}, job, false)
	if err != nil {
		t.Fatal(err)
	}
	r.UseSecret(secret.Of(key), isLocal)
	return r
}

func TestWhoSeesARecord(t *testing.T) {
	dir := t.TempDir()
	own := recordsIn(t, dir, "job", "key", true)
	tooMany := slices.Repeat([]string{"192.0.2.1:7000"}, MaxValue)
	if err := own.Put(t.Context(), Record{Name: own.NameFor(7), Token: 7, Phase: Running, Doors: tooMany}); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		reader *Records
		want   int
	}{
		"the same secret, given":      {recordsIn(t, dir, "job", "key", false), 1},
		"the directory's next secret": {recordsIn(t, dir, "job", "new", true), 1},
		"another secret, given":       {recordsIn(t, dir, "job", "new", false), 0},
		"another job":                 {recordsIn(t, dir, "next", "key", true), 0},
	} {
		all, err := c.reader.All(t.Context())
		if err != nil || len(all) != c.want || c.want > 0 && (all[0].Token != 7 || len(all[0].Doors) == 0) {
			t.Errorf("%s: got %v and %v", name, all, err)
		}
	}
}

func TestARecordThatMakesNoSenseIsNotPassedOver(t *testing.T) {
	for content, isPermanent := range map[string]bool{`{"version":2,"phase":[]}`: true, `{"version":1,"pha`: false, `{}`: false} {
		dir := t.TempDir()
		r := recordsIn(t, dir, "", "key", false)
		name := r.topic + "-" + r.NameFor(1)
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := r.All(t.Context())
		if err == nil || !strings.Contains(err.Error(), name) || IsPermanent(err) != isPermanent {
			t.Errorf("%s gave %v", content, err)
		}
	}
}

func TestASecretIsTheSameHoweverItWasSaved(t *testing.T) {
	for _, content := range []string{"a b", "\ufeffa b\r\n", "\xff\xfea\x00 \x00b\x00\r\x00\n\x00", "a\r\nb"} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, secretName), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		key, err := SecretIn(dir)
		if err != nil || key.Reveal() != "a b" {
			t.Errorf("%q gave %q and %v", content, key.Reveal(), err)
		}
	}
}

func FuzzRecords(f *testing.F) {
	f.Add(`{"version":1,"phase":"running","doors":["127.0.0.1:7"]}`)
	f.Fuzz(func(t *testing.T, value string) {
		record, err := new(Records).decode("name", value)
		if err == nil && (record.Name != "name" || record.Phase == "" || record.Version > recordVersion) {
			t.Errorf("got %+v", record)
		}
	})
}
