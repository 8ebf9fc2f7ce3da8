// Package directory is where the processes of a job leave their addresses for each other: in files, or in etcd.
// An entry is only a hint. Whoever is found through one must still prove the job's secret.
package directory

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"path/filepath"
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
	Close()
}

// Hopeless reports whether trying again would be of no use.
func Hopeless(err error) bool {
	return errors.Is(err, syscall.EACCES) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.EROFS)
}

// OpenEtcd is set by package etcd.
var OpenEtcd func(at *url.URL, needsTLS bool) (Store, error)

// Parse returns the place that a rendezvous names, or nil if it is no URL.
func Parse(text string) (*url.URL, error) {
	scheme, rest, isURL := strings.Cut(text, "://")
	switch scheme = strings.ToLower(scheme); {
	case !isURL:
		return nil, nil
	case scheme == "file" && filepath.IsAbs(rest):
		return &url.URL{Scheme: scheme, Path: rest}, nil
	case scheme == "file":
		return nil, errors.New("want file:// and then an absolute path, as in file:///shared/job")
	case scheme != "etcd":
		return nil, errors.New("want host:port, file:///directory or etcd://host:port/prefix")
	}
	rest, query, _ := strings.Cut(rest, "?")
	hosts, prefix, _ := strings.Cut(rest, "/")
	if hosts == "" || strings.Contains(rest, "@") {
		return nil, errors.New("want etcd://host:port/prefix, with no user or password: a client proves itself by its certificate")
	}
	options, err := url.ParseQuery(query)
	for name := range options {
		if name != "ca" && name != "cert" && name != "key" && name != "tls" {
			err = errors.New("etcd's options are ca, cert, key and tls")
		}
	}
	return &url.URL{Scheme: scheme, Host: hosts, Path: "/" + prefix, RawQuery: query}, err
}

// Directory is one job's part of a store.
type Directory struct {
	Store
	topic string
}

// Open returns the directory of those with the same secret and purpose. It does not wait for a server.
func Open(at *url.URL, key secret.Text, purpose string, needsTLS bool) (d *Directory, err error) {
	mac := hmac.New(sha256.New, []byte(key.Reveal()))
	mac.Write([]byte("tutti directory " + purpose))
	d = &Directory{topic: fmt.Sprintf("%x", mac.Sum(nil)[:8])}
	switch {
	case at.Scheme == "file":
		d.Store = files(at.Path)
	case OpenEtcd == nil:
		err = errors.New(`this program is built without etcd: import _ "github.com/tutti-ccl/tutti/etcd"`)
	default:
		d.Store, err = OpenEtcd(at, needsTLS)
	}
	return d, err
}

// Entry says where a process listens.
type Entry struct {
	Token     uint64 // random, and that of its route
	Network   string // identifies its network namespace, in one word
	Addresses []netip.AddrPort
}

// Announce posts an entry.
func (d *Directory) Announce(ctx context.Context, e Entry) (withdraw func(), err error) {
	value := "in=" + e.Network + "\n"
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
		} else if network, found := strings.CutPrefix(field, "in="); found {
			e.Network = network
		}
	}
	return e, e.Addresses != nil
}
