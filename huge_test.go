package tutti_test

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// hugePeriod is whole pages, and has an odd factor, so that an offset which wraps at any power of two finds other data.
const hugePeriod = 61 << 16

func TestAMessageAbove4GiBIsExact(t *testing.T) {
	if testing.Short() || need.Race {
		t.Skip("it moves 16 GiB")
	}
	const size = 1<<32 + 1<<20 + 3 // of bytes, so that the count of elements is beyond 32 bits too
	need.Memory(t, size+1<<30)
	dst, noise := reserve(t, size), repeatedNoise(t, size+hugePeriod)
	_ = unix.Madvise(dst, unix.MADV_HUGEPAGE) // only for speed

	for name, l := range map[string]layout{"shm": "aa", "tcp": "ab"} {
		t.Run(name, func(t *testing.T) {
			g := l.start(t)
			// Each case starts further into the noise, so what the last left in dst is wrong for it.
			run := func(what string, ops func(src []byte) [2]tutti.Op) {
				noise = noise[1:]
				byRank := ops(noise[:size])
				must(t, g.each(func(c *tutti.Comm) error { return c.Do(bounded(t), byRank[c.Rank()]) })...)
				for at := 0; at < size; at += hugePeriod {
					if n := min(hugePeriod, size-at); !bytes.Equal(dst[at:at+n], noise[:n]) {
						t.Fatalf("%s: the %d bytes from %#x differ", what, n, at)
					}
				}
			}
			run("Send", func(src []byte) [2]tutti.Op { return [2]tutti.Op{tutti.Send(src, 1, 0), tutti.Recv(dst, 0, 0)} })
			run("Broadcast", func(src []byte) [2]tutti.Op {
				return [2]tutti.Op{tutti.Broadcast(src, src, 0), tutti.Broadcast(dst, nil, 0)}
			})
		})
	}
}

// reserve returns memory outside the heap, which is given back when the test ends.
func reserve(t *testing.T, size int) []byte {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(data)) })
	return data
}

// repeatedNoise returns at least size read-only bytes, all of which share one period of memory.
func repeatedNoise(t *testing.T, size int) []byte {
	file, err := unix.MemfdCreate("noise", unix.MFD_CLOEXEC)
	must(t, err)
	defer unix.Close(file)
	period := make([]byte, hugePeriod)
	_, _ = rand.NewChaCha8([32]byte{}).Read(period)
	_, err = unix.Write(file, period)
	must(t, err)
	data := reserve(t, (size/hugePeriod+1)*hugePeriod)
	for at := 0; at < len(data); at += hugePeriod {
		_, err := unix.MmapPtr(file, 0, unsafe.Pointer(&data[at]), hugePeriod, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE)
		must(t, err)
	}
	return data
}
