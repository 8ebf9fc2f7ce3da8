// Package directory is where the processes of a job leave their addresses for each other: in files, or in etcd.
// Whoever is found through it must still prove the job's secret.
//
// Rank 0 of a fixed job leaves an [Entry], which expires. Each member of an elastic group leaves a [Record], which does not.
package directory

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/secret"
)

// Lifetime is how long an entry outlasts its process.
const Lifetime = 10 * time.Second

// MaxValue bounds an entry, and MaxEntries how many of a topic are read.
const (
	MaxValue   = 1 << 10
	MaxEntries = 1 << 15
)

// Store holds values by topic and name. What has been posted shows in every later list.
type Store interface {
	// Post keeps a value there, putting it back if it is lost, until withdraw is called or the process ends.
	Post(ctx context.Context, topic, name, value string) (withdraw func(), err error)
	List(ctx context.Context, topic string) (map[string]string, error)

	// Put stores a value that stays until it is removed. A topic has either posted values or these.
	Put(ctx context.Context, topic, name, value string) error
	// Get returns a value that was put, or "" if there is none.
	Get(ctx context.Context, topic, name string) (string, error)
	// Scan returns the values that were put under the wanted names. It works on a full disk.
	Scan(ctx context.Context, topic string, wanted func(name string) bool) (map[string]string, error)
	Remove(ctx context.Context, topic, name string) error

	Close()
}

// Hopeless reports whether trying again would be of no use.
func Hopeless(err error) bool {
	return errors.Is(err, syscall.EACCES) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.EROFS) || errors.Is(err, errVersion)
}

// OpenEtcd is set by package etcd.
var OpenEtcd func(at *url.URL, needsTLS bool) (Store, error)

// Directory is one job's part of a store.
type Directory struct {
	Store
	topic string
}

// Open returns the directory of those with the same secret and purpose. It does not wait for a server.
func Open(at *url.URL, key secret.Text, purpose string, needsTLS bool) (*Directory, error) {
	store, err := openStore(at, needsTLS)
	return &Directory{store, fingerprint(key, purpose)}, err
}

func openStore(at *url.URL, needsTLS bool) (Store, error) {
	switch {
	case at.Scheme == "file":
		return files(at.Path), nil
	case OpenEtcd == nil:
		return nil, errors.New(`this program is built without etcd: import _ "github.com/tutti-ccl/tutti/etcd"`)
	}
	return OpenEtcd(at, needsTLS)
}

// fingerprint stands for a secret and a purpose in a name, and gives neither away.
func fingerprint(key secret.Text, purpose string) string {
	mac := hmac.New(sha256.New, []byte(key.Reveal()))
	mac.Write([]byte("tutti directory " + purpose))
	return fmt.Sprintf("%x", mac.Sum(nil)[:8])
}

// Entry says where a process listens.
type Entry struct {
	Token     uint64 // random, and that of its route
	Addresses []netip.AddrPort
}

// Announce posts an entry.
func (d *Directory) Announce(ctx context.Context, e Entry) (withdraw func(), err error) {
	value := ""
	for _, address := range e.Addresses {
		if line := address.String() + "\n"; len(value+line) <= MaxValue {
			value += line
		}
	}
	return d.Post(ctx, d.topic, strconv.FormatUint(e.Token, 16), value)
}

// Entries returns those that make sense.
func (d *Directory) Entries(ctx context.Context) (entries []Entry, err error) {
	values, err := d.List(ctx, d.topic)
	for name, value := range values {
		if e, ok := readEntry(name, value); ok {
			entries = append(entries, e)
		}
	}
	return entries, err
}

func readEntry(name, value string) (e Entry, ok bool) {
	var err error
	if e.Token, err = strconv.ParseUint(name, 16, 64); err != nil || len(value) > MaxValue {
		return e, false
	}
	for field := range strings.FieldsSeq(value) {
		if address, err := netip.ParseAddrPort(field); err == nil {
			e.Addresses = append(e.Addresses, address)
		}
	}
	return e, e.Addresses != nil
}
