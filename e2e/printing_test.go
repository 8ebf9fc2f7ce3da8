package e2e

import (
	"bytes"
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/transfer"
)

const hushed = "a-secret-that-is-never-printed"

// secrets has what must not be shown, by name.
type secrets map[string][]byte

// addKey adds a key, and the private key that TLS derives from it.
func (s secrets) addKey(t *testing.T, name string, key []byte) {
	seed, err := hkdf.Key(sha256.New, key, nil, "tutti TLS key", 32)
	must(t, err)
	s[name], s["the TLS key from "+name] = key, seed
}

func (s secrets) addID(t *testing.T, name string, id tutti.ID) {
	s.addKey(t, name, id[22:46])
	text, err := id.MarshalText()
	must(t, err)
	s["the text of "+name] = text[32:60]
}

var verbs = strings.Fields("%v %+v %#v %s %q %+q %x %X %#x %d %b %o %O %c %U %t %e %g %p %w")

// spellings returns how fmt and JSON could write a secret, as a string, a slice or an array.
func spellings(secret []byte) []string {
	all := []string{string(secret), base64.StdEncoding.EncodeToString(secret[:24]), strings.ReplaceAll(fmt.Sprintf("%d", secret), " ", ",")}
	for _, verb := range verbs {
		all = append(all, fmt.Sprintf(verb, secret), fmt.Sprintf(verb, [24]byte(secret)), fmt.Sprintf(verb, string(secret)))
	}
	all = slices.DeleteFunc(all, func(text string) bool { return len(text) < 24 }) // an address, from %p
	for i, text := range all {
		all[i] = text[len(text)/2-8 : len(text)-4] // without a type's name and brackets, which may differ
	}
	return all
}

type (
	exported   struct{ Field any }
	unexported struct{ field any }
)

// printed returns all that fmt, slog and JSON make of an object, by pointer, by value and within other values.
func printed(object any) string {
	forms := []any{object}
	if value := reflect.ValueOf(object); value.Kind() == reflect.Pointer {
		forms = append(forms, value.Elem().Interface())
	}
	var text bytes.Buffer
	for _, form := range forms {
		for _, nested := range []any{form, exported{form}, unexported{form}, &unexported{form}, []any{form}, map[int]any{0: form}} {
			for _, verb := range verbs {
				fmt.Fprintf(&text, verb, nested)
			}
			slog.New(slog.NewTextHandler(&text, nil)).Info("", "object", nested)
			slog.New(slog.NewJSONHandler(&text, nil)).Info("", "object", nested)
			_ = json.NewEncoder(&text).Encode(nested) // what it cannot encode, it does not show
		}
	}
	return text.String()
}

// dump visits all the strings and bytes that reflection can reach, as a debugging printer does.
type dump struct {
	seen  map[visited]bool
	visit func(path string, content []byte)
}

type visited struct {
	address unsafe.Pointer
	kind    reflect.Type
}

func (d dump) walk(path string, v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Map, reflect.Slice:
		at := visited{v.UnsafePointer(), v.Type()}
		if v.IsNil() || d.seen[at] {
			return
		}
		d.seen[at] = true
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		d.walk(path, v.Elem())
	case reflect.String:
		d.visit(path, []byte(v.String()))
	case reflect.Struct:
		for field, value := range v.Fields() {
			d.walk(path+"."+field.Name, value)
		}
	case reflect.Map:
		for entry := v.MapRange(); entry.Next(); {
			d.walk(path, entry.Key())
			d.walk(path, entry.Value())
		}
	case reflect.Slice, reflect.Array:
		var content []byte
		for i := range v.Len() {
			if element := v.Index(i); element.Kind() == reflect.Uint8 {
				content = append(content, byte(element.Uint()))
			} else {
				d.walk(path, element)
			}
		}
		d.visit(path, content)
	}
}

func (s secrets) checkHidden(t *testing.T, objects ...any) {
	// With one thread and no collector, no other goroutine is stopped half way through a change to a map that is being read.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	for _, object := range objects {
		text := printed(object)
		for name, secret := range s {
			for _, spelling := range spellings(secret) {
				if strings.Contains(text, spelling) {
					t.Errorf("printing a %T shows %s, as %q", object, name, spelling)
					break
				}
			}
		}
		dump{make(map[visited]bool), func(path string, content []byte) {
			for name, secret := range s {
				if bytes.Contains(content, secret) {
					t.Errorf("%s holds %s", path, name)
				}
			}
		}}.walk(fmt.Sprintf("(%T)", object), reflect.ValueOf(object))
	}
}

type noState struct{}

func (noState) MarshalBinary() ([]byte, error) { return nil, nil }
func (noState) UnmarshalBinary([]byte) error   { return nil }

func TestNoWayOfPrintingShowsASecret(t *testing.T) {
	if need.Race {
		t.Skip("printing a live object reads what its goroutines write")
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	hidden := secrets{"the secret": []byte(hushed)}
	key := sha256.Sum256([]byte("tutti job secret\x00" + hushed))
	hidden.addKey(t, "the secret's key", key[:24])
	options := []tutti.Option{tutti.WithSecret(hushed), tutti.WithSecretFile(hushed), tutti.WithTLS(true), tutti.WithTransports("tcp"), tutti.WithInterfaces("lo")}

	t.Run("settings", func(t *testing.T) {
		values, err := settings.Resolve(nil, options)
		must(t, err)
		_, err = tutti.NewID(tutti.WithSecretFile(hushed))
		if !errors.Is(err, tutti.ErrInvalidArgument) {
			t.Fatal("a missing file gave", err)
		}
		hidden.checkHidden(t, options, &options[0], values, err)
	})
	t.Run("communicator", func(t *testing.T) {
		id, err := tutti.NewID(options...)
		must(t, err)
		var peer *tutti.Comm
		met := make(chan error)
		go func() {
			var err error
			peer, err = tutti.Init(ctx, id, 2, 1, options...)
			if err == nil {
				err = peer.Do(ctx, tutti.Barrier())
			}
			met <- err
		}()
		c, err := tutti.Init(ctx, id, 2, 0, options...)
		must(t, err)
		defer c.Abort()
		must(t, errors.Join(c.Do(ctx, tutti.Barrier()), <-met))
		defer peer.Abort()
		growID, err := c.GrowID()
		must(t, err)
		hidden.addID(t, "the ID's key", id)
		hidden.addID(t, "the key of GrowID", growID)
		pending := c.Start(ctx, tutti.Barrier())
		_, used := tutti.Init(ctx, growID, 2, 0, options...)
		hidden.checkHidden(t, c, pending, used)
	})
	t.Run("elastic", func(t *testing.T) {
		config := elastic.Config{State: noState{}}
		group, err := elastic.Open(ctx, config, append(options, tutti.WithRendezvous("file://"+t.TempDir()))...)
		must(t, err)
		defer group.Close()
		hidden.checkHidden(t, group, &config)
	})
	t.Run("transfer", func(t *testing.T) {
		var agents [2]*transfer.Agent
		for i := range agents {
			agent, err := transfer.Listen("127.0.0.1:0", options...)
			must(t, err)
			defer agent.Close()
			agents[i] = agent
		}
		source, err := agents[0].Register("source", tutti.BufferOf(make([]byte, 64)), transfer.ReadOnly)
		must(t, err)
		target, err := agents[1].Register("target", tutti.BufferOf(make([]byte, 64)), transfer.Private)
		must(t, err)
		must(t, errors.Join(agents[1].Link(ctx, agents[0].Address())...))
		handle, err := agents[1].Lookup(ctx, agents[0].Address(), "source")
		must(t, err)
		pull := transfer.Pull(target, handle, transfer.Range{Size: 64})
		must(t, agents[1].Do(ctx, pull))
		grant, err := source.Grant(transfer.ReadOnly, []int{0})
		must(t, err)
		hidden.checkHidden(t, agents[0], agents[1], source, target, &handle, &pull, grant)
	})
}

func TestJSONShowsNoIDAndSaysHowToCarryOne(t *testing.T) {
	id, err := tutti.NewID(tutti.WithInterfaces("lo"), tutti.WithIDLifetime(1e6))
	must(t, err)
	text, err := id.MarshalText()
	must(t, err)
	type message struct{ ID, Unset tutti.ID }
	var logged bytes.Buffer
	slog.New(slog.NewJSONHandler(&logged, nil)).Info("", "value", message{ID: id}, "pointer", &message{ID: id}, "list", []tutti.ID{id})
	if bytes.Contains(logged.Bytes(), text[32:60]) || !strings.Contains(logged.String(), id.String()) {
		t.Errorf("slog wrote %s", &logged)
	}

	encoded, err := json.Marshal(message{ID: id})
	must(t, err)
	var back message
	err = json.Unmarshal(encoded, &back)
	if !errors.Is(err, tutti.ErrInvalidArgument) || !strings.Contains(err.Error(), "send the result of ID.MarshalText") {
		t.Errorf("reading %s gave %v", encoded, err)
	}

	encoded, err = json.Marshal(map[string]any{"ID": "\ufeff" + string(text) + "\r\n", "Unset": tutti.ID{}})
	must(t, err)
	must(t, json.Unmarshal(encoded, &back))
	if back != (message{ID: id}) {
		t.Errorf("reading the text form gave %v, want %v", back, id)
	}
}
