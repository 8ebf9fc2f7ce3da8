package status

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/recorder"
)

// Event is an event in the Trace Event Format, which Perfetto opens. Its times are microseconds of the host's wall clock.
type Event struct {
	Name     string         `json:"name"`
	Phase    string         `json:"ph"`
	Category string         `json:"cat,omitempty"`
	ID       string         `json:"id,omitempty"`
	At       float64        `json:"ts"`
	Duration float64        `json:"dur,omitempty"`
	Process  int            `json:"pid"`
	Thread   int            `json:"tid"`
	Args     map[string]any `json:"args,omitempty"`
}

// Trace sets r.History from the entries of the rank's flight recorder. The pending entries must come last.
func (r *Rank) Trace(communicator string, entries []recorder.Entry) {
	// A float64 cannot hold the nanoseconds since 1970, and rounding could make slices overlap.
	now := recorder.Now()
	offset := now.Time().UnixMicro() - int64(now)/1e3
	micro := func(m recorder.Timestamp) float64 { return float64(offset + int64(m)/1e3) }
	title := fmt.Sprintf("%s: rank %d on %s", communicator, r.Rank, r.Host)
	r.History = []Event{
		{Name: "process_name", Phase: "M", Args: map[string]any{"name": title}},
		{Name: "process_sort_index", Phase: "M", Args: map[string]any{"sort_index": r.Rank}},
	}
	last := now // an operation that was not timed is shown at the end of the last one that was
	if i := slices.IndexFunc(entries, func(e recorder.Entry) bool { return e.Began != 0 }); i >= 0 {
		last = entries[i].Began
	}
	for _, e := range entries {
		args := map[string]any{"call": e.String()}
		if e.Failed {
			args["failure"] = r.Detail
		}
		began := last
		if e.Failed || e.Began != 0 {
			began = e.Began
			last = cmp.Or(e.Ended, now)
			if e.Ended == 0 {
				args["pending"] = true
			}
		} else {
			args["timed"] = false
		}
		name, from, to := e.Kind.String(), micro(began), micro(last)
		if !e.Kind.PointToPoint() {
			r.History = append(r.History, Event{Name: name, Phase: "X", Category: "collective", At: from, Duration: to - from, Args: args})
			continue
		}
		args["peer"] = e.Peer
		if e.Peer < 0 { // no message has matched this receive from any rank
			args["peer"] = "any"
		}
		// Messages overlap, which the format allows only for pairs of a beginning and an end.
		id := fmt.Sprintf("%s/%d/%d", communicator, r.Rank, len(r.History))
		r.History = append(r.History,
			Event{Name: name, Phase: "b", Category: "message", ID: id, At: from, Args: args},
			Event{Name: name, Phase: "e", Category: "message", ID: id, At: to})
	}
}

// encode writes a rank's events, each after a comma, under the given process number.
func (r *Rank) encode(into *bytes.Buffer, process int) {
	for _, event := range r.History {
		event.Process, event.Thread = process, process
		line, _ := json.Marshal(event) // it holds nothing that could fail
		into.WriteString(",\n")
		into.Write(line)
	}
}

const traceEnd = "\n]\n"

// WriteTrace writes the histories of all ranks as one trace.
func WriteTrace(w io.Writer, communicators []Communicator) error {
	var text bytes.Buffer
	process := 0
	for _, c := range communicators {
		for i := range c.Ranks {
			process++
			c.Ranks[i].encode(&text, process)
		}
	}
	_, err := w.Write(slices.Concat([]byte("["), bytes.TrimPrefix(text.Bytes(), []byte(",")), []byte(traceEnd)))
	return err
}

// AddTo adds a rank's history to the trace in a file, to which the other ranks may be adding as well. After a failure no
// rank can count on another to finish the file, so each locks it, writes over the closing bracket, and adds a new one.
func (r *Rank) AddTo(path string) (err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o644)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	var text bytes.Buffer
	r.encode(&text, 1+r.Rank)
	text.WriteString(traceEnd)

	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			break
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Since(began) > 2*time.Second {
			return fmt.Errorf("lock %s: %w", path, err)
		}
	}
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if size == 0 {
		text.Bytes()[0] = '['
	}
	end := max(size-int64(len(traceEnd)), 0)
	err = writeThrough(file, text.Bytes(), end)
	if err != nil {
		return errors.Join(err, restore(file, size))
	}
	return nil
}

// writeThrough is WriteAt that also reports the errors that a network file system keeps until a
// descriptor is closed. It closes a copy of the descriptor, so the file stays locked.
func writeThrough(file *os.File, text []byte, offset int64) error {
	descriptor, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("duplicate the descriptor of %s: %w", file.Name(), err)
	}
	duplicate := os.NewFile(uintptr(descriptor), file.Name())
	_, err = duplicate.WriteAt(text, offset)
	return errors.Join(err, duplicate.Close())
}

// restore takes back a part that was not written whole, so that the other ranks' parts stay a valid trace.
// It works on a full disk, since it writes only over bytes that the file already had.
func restore(file *os.File, size int64) error {
	err := file.Truncate(size)
	if err != nil || size < int64(len(traceEnd)) {
		return err
	}
	_, err = file.WriteAt([]byte(traceEnd), size-int64(len(traceEnd)))
	return err
}
