package directory

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/secret"
)

// files is a directory with a file for each value, which its process writes again and again.
type files string

// write has a file appear whole, and returns the time of the file system's clock. Place is os.Rename or os.Link.
func (f files) write(name, content string, place func(from, to string) error) (now time.Time, err error) {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return now, err
	}
	temporary, err := os.CreateTemp(string(f), ".new-")
	if err != nil {
		return now, err
	}
	defer func() { _ = os.Remove(temporary.Name()) }() // unless it was renamed
	_, err = temporary.WriteString(content)
	if err = errors.Join(err, temporary.Close()); err != nil {
		return now, err
	}
	info, err := os.Stat(temporary.Name())
	if err != nil {
		return now, err
	}
	return info.ModTime(), place(temporary.Name(), filepath.Join(string(f), name))
}

func (f files) Post(_ context.Context, topic, name, value string) (withdraw func(), err error) {
	name = topic + "-" + name
	if _, err := f.write(name, value, os.Rename); err != nil {
		return nil, err
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			select {
			case <-time.After(Lifetime / 5):
				_, _ = f.write(name, value, os.Rename) // the next may succeed
			case <-stop:
				_ = os.Remove(filepath.Join(string(f), name)) // or it expires
				return
			}
		}
	}()
	return sync.OnceFunc(func() {
		close(stop)
		<-stopped
	}), nil
}

// List removes what has expired. It writes first, which tells the server's time and empties NFS's cache of the directory.
func (f files) List(_ context.Context, topic string) (map[string]string, error) {
	now, err := f.write("", "", func(_, _ string) error { return nil })
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(f))
	values := make(map[string]string)
	for _, entry := range entries {
		name, ours := strings.CutPrefix(entry.Name(), topic+"-")
		if !ours || !entry.Type().IsRegular() || len(values) == MaxEntries {
			continue
		}
		path := filepath.Join(string(f), entry.Name())
		switch value, info, bad := read(path); {
		case errors.Is(bad, fs.ErrNotExist):
		case bad != nil:
			err = bad
		case now.Sub(info.ModTime()) > Lifetime:
			_ = os.Remove(path)
		default:
			values[name] = value
		}
	}
	return values, err
}

func (files) Close() {}

func read(path string) (string, fs.FileInfo, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	content, bad := io.ReadAll(io.LimitReader(file, MaxValue+1))
	return string(content), info, errors.Join(err, bad)
}

// SecretIn returns the secret that a directory holds, which the first to ask makes. Only its user can read it.
func SecretIn(directory string) (secret.Text, error) {
	if _, err := files(directory).write("secret", rand.Text(), os.Link); err != nil && !errors.Is(err, fs.ErrExist) {
		return secret.Text{}, err
	}
	path := filepath.Join(directory, "secret")
	text, info, err := read(path)
	if err != nil {
		return secret.Text{}, err
	}
	if text = strings.TrimSpace(text); text == "" || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() || info.Mode().Perm()&0o077 != 0 {
		return secret.Text{}, fmt.Errorf("%s is empty, or is not this user's alone: remove it, or set TUTTI_SECRET", path)
	}
	return secret.Of(text), nil
}
