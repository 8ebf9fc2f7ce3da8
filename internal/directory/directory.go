// Package directory is where the processes of a job leave their addresses for each other: in files, or in etcd.
// Whoever is found through it must still prove the job's secret.
//
// Rank 0 of a fixed job leaves an [Entry], which expires. Each member of an elastic group leaves a [Record], which does not.
//
// A [Store] may be used by any goroutine, and keeps each posted value alive in the background. Of tutti's packages,
// directory imports only parse and secret.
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
	// List returns the posted values of a topic that have not expired, by name.
	List(ctx context.Context, topic string) (map[string]string, error)

	// Put stores a value that stays until it is removed. A topic has either posted values or these.
	Put(ctx context.Context, topic, name, value string) error
	// Get returns a value that was put, or "" if there is none.
	Get(ctx context.Context, topic, name string) (string, error)
	// Scan returns the values that were put under the wanted names. It works on a full disk.
	Scan(ctx context.Context, topic string, wanted func(name string) bool) (map[string]string, error)
	// Remove deletes a value that was put. It succeeds too if there is none.
	Remove(ctx context.Context, topic, name string) error

	Close()
}

// IsPermanent reports whether a store's error is permanent, so that trying again would be of no use.
func IsPermanent(err error) bool {
	return errors.Is(err, syscall.EACCES) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.EROFS) || errors.Is(err, errVersion)
}

// An Opener returns the store at a URL, without waiting for a server.
type Opener func(at *url.URL, needsTLS bool) (Store, error)

// openEtcd is nil unless the program imports package etcd.
var openEtcd Opener

// RegisterEtcd makes etcd:// URLs work, in the way of a database/sql driver, so that a program which does not import
// package etcd does not link its client. It must be called from an init function.
func RegisterEtcd(open Opener) { openEtcd = open }

// Directory is one job's part of a store.
type Directory struct {
	Store
	topic string
}

// Open returns the directory that all processes with the same secret and purpose share. It does not wait for a server.
func Open(at *url.URL, key secret.Text, purpose string, needsTLS bool) (*Directory, error) {
	store, err := openStore(at, needsTLS)
	return &Directory{store, fingerprint(key, purpose)}, err
}

func openStore(at *url.URL, needsTLS bool) (Store, error) {
	switch {
	case at.Scheme == "file":
		return fileStore(at.Path), nil
	case openEtcd == nil:
		return nil, errors.New(`this program is built without etcd: import _ "github.com/tutti-ccl/tutti/etcd"`)
	}
	return openEtcd(at, needsTLS)
}

// fingerprint stands for a secret and a purpose in a name, and gives neither away.
func fingerprint(key secret.Text, purpose string) string {
	mac := hmac.New(sha256.New, []byte(key.Reveal()))
	mac.Write([]byte("tutti directory " + purpose))
	return fmt.Sprintf("%x", mac.Sum(nil)[:8])
}

// Entry says where a process listens.
type Entry struct {
	Token     uint64 // a random number, which also names the process's route for the rendezvous
	Addresses []netip.AddrPort
}

// Announce posts an entry, with as many of its addresses as fit, until withdraw is called.
func (d *Directory) Announce(ctx context.Context, e Entry) (withdraw func(), err error) {
	value := ""
	for _, address := range e.Addresses {
		if line := address.String() + "\n"; len(value+line) <= MaxValue {
			value += line
		}
	}
	return d.Post(ctx, d.topic, strconv.FormatUint(e.Token, 16), value)
}

// Entries returns the posted entries. It skips any that it cannot parse.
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
	token, err := strconv.ParseUint(name, 16, 64)
	if err != nil || len(value) > MaxValue {
		return e, false
	}
	e.Token = token
	for field := range strings.FieldsSeq(value) {
		if address, err := netip.ParseAddrPort(field); err == nil {
			e.Addresses = append(e.Addresses, address)
		}
	}
	return e, e.Addresses != nil
}
