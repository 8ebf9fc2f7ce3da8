// Command blocks is the baseline of a transfer. It moves the blocks that "tutti bench transfer" does, in
// the plainest way, and reports likewise.
//
//	blocks PARTS BLOCK BLOCKS DURATION
//
// PARTS is the number of blocks in a call of writev or readv on loopback, or 0 for a copy by one thread.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: blocks PARTS BLOCK BLOCKS DURATION")
	}
	size := must(strconv.Atoi(os.Args[2]))
	count := must(strconv.Atoi(os.Args[3]))
	least := must(time.ParseDuration(os.Args[4]))
	random := rand.New(rand.NewPCG(1, 2))
	shuffled := func() (blocks [][]byte) {
		cache := make([]byte, size*count)
		for _, block := range random.Perm(count) {
			blocks = append(blocks, cache[block*size:][:size])
		}
		return blocks
	}
	dst, src := shuffled(), shuffled()
	noise := rand.NewChaCha8([32]byte{})
	for _, block := range src {
		must(noise.Read(block))
	}
	move := func() {
		for i := range dst {
			copy(dst[i], src[i])
		}
	}
	if parts := must(strconv.Atoi(os.Args[1])); parts > 0 {
		move = overLoopback(dst, src, parts)
	}
	move()
	began, rounds := time.Now(), 0
	for ; time.Since(began) < least; rounds++ {
		move()
	}
	rate, wrong := float64(rounds*size*count)/time.Since(began).Seconds(), 0
	for i := range dst {
		if !bytes.Equal(dst[i], src[i]) {
			wrong++
		}
	}
	must(0, json.NewEncoder(os.Stdout).Encode(map[string]any{"bytes_per_second": rate, "wrong": wrong}))
}

// overLoopback has one thread write and another read, on blocking sockets.
func overLoopback(dst, src [][]byte, parts int) func() {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	blocking := func(conn net.Conn) *os.File {
		file := must(conn.(*net.TCPConn).File())
		must(0, unix.SetNonblock(int(file.Fd()), false))
		return file
	}
	out := blocking(must(net.Dial("tcp", listener.Addr().String())))
	in := blocking(must(listener.Accept()))
	return func() {
		go pump(out, src, parts, unix.Writev)
		pump(in, dst, parts, unix.Readv)
	}
}

func pump(socket *os.File, blocks [][]byte, parts int, call func(int, [][]byte) (int, error)) {
	defer runtime.KeepAlive(socket)
	for left := slices.Clone(blocks); len(left) > 0; {
		n, err := call(int(socket.Fd()), left[:min(len(left), parts)])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if must(n, err) == 0 {
			log.Fatal(io.ErrUnexpectedEOF)
		}
		for ; len(left) > 0 && n >= len(left[0]); left = left[1:] {
			n -= len(left[0])
		}
		if n > 0 {
			left[0] = left[0][n:]
		}
	}
}
