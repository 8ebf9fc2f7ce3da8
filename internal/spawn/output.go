package spawn

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// longestLine bounds what is held back for want of a newline. A longer line is split.
const longestLine = 1 << 20

// output merges the ranks' output, a whole line at a time.
type output struct {
	stdout, stderr io.Writer
	writing        sync.Mutex // guards stdout and stderr
	relays         sync.WaitGroup
	pipes          []*os.File // the ends that the relays read; only the supervisor's goroutine uses the list
}

// open returns a rank's standard output and error, for the caller to close once the rank has them.
func (o *output) open(tag string) (stdout, stderr *os.File, err error) {
	if stdout, err = o.pipe(tag, o.stdout); err != nil {
		return nil, nil, err
	}
	if stderr, err = o.pipe(tag, o.stderr); err != nil {
		return nil, nil, errors.Join(err, stdout.Close())
	}
	return stdout, stderr, nil
}

func (o *output) pipe(tag string, to io.Writer) (*os.File, error) {
	from, end, err := os.Pipe()
	if err == nil {
		o.pipes = append(o.pipes, from)
		o.relays.Go(func() { o.relay(tag, to, from) })
	}
	return end, err
}

func (o *output) relay(tag string, to io.Writer, from *os.File) {
	defer from.Close()
	lines := bufio.NewScanner(drainingReader{from})
	lines.Buffer(nil, 2*longestLine)
	lines.Split(splitLines)
	line := []byte(tag)
	for lines.Scan() {
		line = append(line[:len(tag)], lines.Bytes()...)
		if last := line[len(line)-1]; last != '\n' && last != '\r' {
			line = append(line, '\n')
		}
		o.write(to, line)
	}
}

// splitLines is a [bufio.SplitFunc] that keeps the end of each line. A carriage return ends a line too, so
// that a progress bar shows as it moves. That must wait for the next byte, which may be the newline of the same line.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n")
	switch {
	case end >= 0 && data[end] == '\n':
		advance = end + 1
	case end >= 0 && bytes.HasPrefix(data[end:], []byte("\r\n")):
		advance = end + 2
	case end >= 0 && end+1 < len(data):
		advance = end + 1
	case atEOF && len(data) > 0, len(data) >= longestLine:
		advance = len(data)
	default:
		return 0, nil, nil
	}
	return advance, data[:advance], nil
}

func (o *output) write(to io.Writer, line []byte) {
	o.writing.Lock()
	defer o.writing.Unlock()
	_, _ = to.Write(line) // the ranks must not block because no one listens
}

// drainingReader reads a pipe. Once the pipe's deadline has passed, it returns what the pipe still holds, and then
// io.EOF.
type drainingReader struct{ *os.File }

func (r drainingReader) Read(b []byte) (int, error) {
	n, err := r.File.Read(b)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return n, err
	}
	if raw, err := r.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), b) })
	}
	if n <= 0 {
		return 0, io.EOF
	}
	return n, nil
}

// wait relays what is left, once the ranks have ended. It does not wait for a
// daemon that left their process group and still holds a pipe.
func (o *output) wait() {
	for _, pipe := range o.pipes {
		_ = pipe.SetReadDeadline(time.Now())
	}
	o.relays.Wait()
}
