package directory

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/secret"
)

func TestAnEntryLastsUntilItIsWithdrawnOrExpires(t *testing.T) {
	at, _ := Parse("FILE://" + t.TempDir() + "/not there?yet")
	d, _ := Open(at, secret.Of("a secret"), "a purpose", false)
	want := []Entry{{Token: 1 << 63, Addresses: []netip.AddrPort{netip.MustParseAddrPort("[::1]:7"), netip.MustParseAddrPort("127.0.0.1:7")}}}
	withdraw, err := d.Announce(t.Context(), want[0])
	if err != nil {
		t.Fatal(err)
	}
	old, then := filepath.Join(at.Path, d.topic+"-2"), time.Now().Add(-2*Lifetime)
	if os.WriteFile(old, []byte("127.0.0.1:8"), 0o600) != nil || os.Chtimes(old, then, then) != nil {
		t.Fatal("cannot leave an old entry")
	}
	got, err := d.Entries(t.Context())
	withdraw()
	if left, _ := os.ReadDir(at.Path); err != nil || !reflect.DeepEqual(got, want) || len(left) > 0 {
		t.Errorf("got %v and %v, and %v were left", got, err, left)
	}
}

func FuzzEntries(f *testing.F) {
	f.Add("ff", "127.0.0.1:7\n[::1%lo]:8 nonsense")
	f.Fuzz(func(t *testing.T, name, value string) {
		if e, ok := readEntry(name, value); ok && (len(value) > MaxValue || !e.Addresses[0].IsValid()) {
			t.Errorf("got %v", e)
		}
	})
}
