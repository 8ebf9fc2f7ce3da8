package launch

import (
	"bufio"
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
	writing        sync.Mutex
	relays         sync.WaitGroup
	pipes          []*os.File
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
	reader, line := bufio.NewReader(remains{from}), []byte(tag)
	for {
		part, err := reader.ReadSlice('\n')
		line = append(line, part...)
		more := errors.Is(err, bufio.ErrBufferFull)
		if more && len(line) < longestLine {
			continue
		}
		if len(line) > len(tag) {
			if err != nil {
				line = append(line, '\n')
			}
			o.write(to, line)
		}
		if line = line[:len(tag)]; err != nil && !more {
			return
		}
	}
}

func (o *output) write(to io.Writer, line []byte) {
	o.writing.Lock()
	defer o.writing.Unlock()
	_, _ = to.Write(line) // the ranks must not block because no one listens
}

// remains reads a pipe, and past its deadline only what is in it already.
type remains struct{ *os.File }

func (r remains) Read(b []byte) (int, error) {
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
