package gpu

import (
	"errors"
	"sync/atomic"
)

// Latch holds any number of streams until the host opens it. Unlike a CommandList it allocates nothing, so it works
// when the GPU is out of memory. Its pinned word only ever rises, so the word can serve a new latch before the
// streams of the old one have reached their wait.
type Latch struct {
	device *Device
	word   *uint32
	wait   Command
}

// latchCount is far more than the number of failed communicators that a process has file descriptors for.
const latchCount = 1 << 14

// NewLatch returns a closed latch. The caller must open it in the end.
func (d *Device) NewLatch() (*Latch, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	words := wordsOf[uint32](d.latchWords.Bytes)
	for i := range words {
		if word := &words[i]; !d.usedLatches[word] {
			d.usedLatches[word] = true
			wait := Command{Kind: WaitValue, Src: d.latchWords.At + Pointer(4*i), Value: atomic.LoadUint32(word) + 1}
			return &Latch{d, word, wait}, nil
		}
	}
	return nil, errors.New("too many communicators have failed without being aborted")
}

// Hold makes a stream wait until the latch is open.
func (l *Latch) Hold(stream Stream) error { return l.device.driver.Submit(stream, []Command{l.wait}) }

// Open releases the latch's streams. It does not call the driver.
func (l *Latch) Open() {
	atomic.StoreUint32(l.word, l.wait.Value)
	d := l.device
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.usedLatches, l.word)
}
