// Command limits is one rank of a measurement that AllReduce is held against. Rank 0 reports as "tutti bench --json" does.
//
//	limits copy BYTES DURATION     every rank copies that many bytes at once
//	limits stream BYTES DURATION   every rank sends the next, by plain TCP, what an AllReduce of that size must
//	limits echo BYTES DURATION     rank 0 has rank 1 send back that many bytes, by plain TCP
//	limits launch                  the time from LAUNCHED_AT, in Unix nanoseconds, to the end of the first AllReduce
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/tutti-ccl/tutti"
)

var ctx = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	c := must(tutti.InitFromEnv(ctx))
	var size, wrong int
	var seconds float64
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "launch":
		data := []float32{1, 1}
		must(0, c.Do(ctx, tutti.AllReduce(data, data, tutti.Sum)))
		now := time.Now()
		launched := time.Unix(0, must(strconv.ParseInt(os.Getenv("LAUNCHED_AT"), 10, 64)))
		size = 8
		seconds = slowest(c, now.Sub(launched))
		if data[0] != float32(c.Size()) {
			wrong++
		}
	case len(args) == 3 && calls[args[0]] != nil:
		size = must(strconv.Atoi(args[1]))
		seconds = timeCalls(c, calls[args[0]](c, size), must(time.ParseDuration(args[2])))
	default:
		log.Fatal("usage: limits copy|stream|echo BYTES DURATION, or limits launch")
	}
	if c.Rank() == 0 {
		fmt.Printf(`{"results":[{"bytes":%d,"microseconds":%f,"wrong":%d}]}`+"\n", size, seconds*1e6, wrong)
	}
	must(0, c.Close())
}

func slowest(c *tutti.Comm, d time.Duration) float64 {
	seconds := []float64{d.Seconds()}
	must(0, c.Do(ctx, tutti.AllReduce(seconds, seconds, tutti.Max)))
	return seconds[0]
}

// timeCalls returns the slowest rank's mean, by the method of "tutti bench".
func timeCalls(c *tutti.Comm, call func(), about time.Duration) float64 {
	batch := func(calls int) float64 {
		must(0, c.Do(ctx, tutti.Barrier()))
		began := time.Now()
		for range calls {
			call()
		}
		return slowest(c, time.Since(began))
	}
	calls, seconds := 1, 0.0
	for seconds < about.Seconds()/4 && calls < 1<<30 {
		calls *= 2
		seconds = batch(calls)
	}
	calls = max(3, int(about.Seconds()/seconds*float64(calls)))
	return batch(calls) / float64(calls)
}

var calls = map[string]func(c *tutti.Comm, size int) func(){
	"copy": func(_ *tutti.Comm, size int) func() {
		dst, src := make([]byte, size), bytes.Repeat([]byte{1}, size)
		return func() { copy(dst, src) }
	},
	"stream": func(c *tutti.Comm, size int) func() {
		next, previous := ring(c)
		size = 2 * size * (c.Size() - 1) / c.Size()
		dst, src := make([]byte, size), bytes.Repeat([]byte{1}, size)
		return func() {
			go func() { must(next.Write(src)) }()
			must(io.ReadFull(previous, dst))
		}
	},
	"echo": func(c *tutti.Comm, size int) func() {
		next, previous := ring(c)
		data := make([]byte, size)
		return func() {
			switch c.Rank() {
			case 0:
				must(next.Write(data))
				must(io.ReadFull(next, data))
			case 1:
				must(io.ReadFull(previous, data))
				must(previous.Write(data))
			}
		}
	},
}

// ring connects each rank to the next, on the interface that TUTTI_IFACE names.
func ring(c *tutti.Comm) (next, previous net.Conn) {
	addresses := must(must(net.InterfaceByName(os.Getenv("TUTTI_IFACE"))).Addrs())
	if len(addresses) == 0 || addresses[0].(*net.IPNet).IP.To4() == nil {
		must(0, errors.New("TUTTI_IFACE needs an IPv4 address"))
	}
	own := &net.TCPAddr{IP: addresses[0].(*net.IPNet).IP.To4()}
	listener := must(net.ListenTCP("tcp4", own))
	defer listener.Close()
	ip, port := make([]byte, 4), make([]int, 1)
	before, after := (c.Rank()+c.Size()-1)%c.Size(), (c.Rank()+1)%c.Size()
	must(0, c.Do(ctx, tutti.Send([]byte(own.IP), before, 0), tutti.Send([]int{listener.Addr().(*net.TCPAddr).Port}, before, 1),
		tutti.Recv(ip, after, 0), tutti.Recv(port, after, 1)))
	return must(net.DialTCP("tcp4", nil, &net.TCPAddr{IP: ip, Port: port[0]})), must(listener.Accept())
}
