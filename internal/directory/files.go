package directory

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// fileStore is a Store in a directory of a file system, which may be NFS. It has a file for each value. A posted value
// expires by its file's modification time, so a goroutine writes it again and again.
type fileStore string

// write makes a file appear whole, by giving a temporary file to place, which is os.Rename or os.Link. It returns the
// time on the file system's clock.
func (f fileStore) write(name, content string, place func(from, to string) error) (now time.Time, err error) {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return now, err
	}
	temporary, err := os.CreateTemp(string(f), ".new-")
	if err != nil {
		return now, err
	}
	defer func() { _ = os.Remove(temporary.Name()) }() // fails if the file was renamed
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

func (f fileStore) Post(_ context.Context, topic, name, value string) (withdraw func(), err error) {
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
				_, _ = f.write(name, value, os.Rename) // if this fails, the next write may succeed in time
			case <-stop:
				_ = os.Remove(filepath.Join(string(f), name)) // if this fails, the file expires
				return
			}
		}
	}()
	return sync.OnceFunc(func() {
		close(stop)
		<-stopped
	}), nil
}

// touch writes a file and removes it, which tells the server's time and empties NFS's cache of the directory.
func (f fileStore) touch() (now time.Time, err error) {
	return f.write("", "", func(_, _ string) error { return nil })
}

func (f fileStore) path(topic, name string) string { return filepath.Join(string(f), topic+"-"+name) }

// List also removes the files that have expired.
func (f fileStore) List(_ context.Context, topic string) (map[string]string, error) {
	now, err := f.touch()
	if err != nil {
		return nil, err
	}
	names, err := f.names(topic)
	values := make(map[string]string)
	for _, name := range names {
		value, info, readErr := readFile(f.path(topic, name))
		switch {
		case isMissing(readErr):
		case readErr != nil:
			err = readErr
		case now.Sub(info.ModTime()) > Lifetime:
			_ = os.Remove(f.path(topic, name))
		default:
			values[name] = value
		}
	}
	return values, err
}

func (f fileStore) names(topic string) (names []string, err error) {
	entries, err := os.ReadDir(string(f))
	for _, entry := range entries {
		name, ours := strings.CutPrefix(entry.Name(), topic+"-")
		if ours && entry.Type().IsRegular() && len(names) < MaxEntries {
			names = append(names, name)
		}
	}
	return names, err
}

// Put falls back on overwriting the file in place, which a full disk still allows. It pads the value with spaces then.
func (f fileStore) Put(_ context.Context, topic, name, value string) error {
	_, err := f.write(topic+"-"+name, value, os.Rename)
	if err == nil {
		return nil
	}
	file, openErr := os.OpenFile(f.path(topic, name), os.O_WRONLY, 0)
	if openErr != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%-*s", MaxValue, value)
	return errors.Join(err, file.Close())
}

func (f fileStore) Get(_ context.Context, topic, name string) (string, error) {
	value, _, err := readFile(f.path(topic, name))
	if isMissing(err) {
		return "", nil
	}
	return strings.TrimSpace(value), err
}

func (f fileStore) Scan(ctx context.Context, topic string, wanted func(name string) bool) (map[string]string, error) {
	_, _ = f.touch() // fails on a full disk, which can still be read
	names, err := f.names(topic)
	if err != nil && !isMissing(err) {
		return nil, err
	}
	values := make(map[string]string)
	for _, name := range names {
		if !wanted(name) {
			continue
		}
		value, err := f.Get(ctx, topic, name)
		if err != nil {
			return nil, err
		}
		if value != "" {
			values[name] = value
		}
	}
	return values, nil
}

func (f fileStore) Remove(_ context.Context, topic, name string) error {
	err := os.Remove(f.path(topic, name))
	if isMissing(err) {
		return nil
	}
	return err
}

func isMissing(err error) bool { return errors.Is(err, fs.ErrNotExist) }

func (fileStore) Close() {}

func readFile(path string) (string, fs.FileInfo, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	content, readErr := io.ReadAll(io.LimitReader(file, MaxValue+1))
	return string(content), info, errors.Join(err, readErr)
}
