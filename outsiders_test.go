package tutti_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// pester sends every kind of nonsense to a listener of this test, and leaves the connections open.
func pester(t *testing.T, address netip.AddrPort, id tutti.ID) {
	dial := func() net.Conn {
		conn, err := net.DialTimeout("tcp", address.String(), time.Minute)
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	for _, nonsense := range [][]byte{
		nil,
		message(1, 2, 3, 5000),
		[]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
		bytes.Repeat([]byte{0xff}, 8),
		append([]byte("\x89tutti\x01\x00"), bytes.Repeat([]byte{0xff}, 200)...),
	} {
		_, _ = dial().Write(nonsense) // it may be dropped before it has finished
	}
	// Another job's hello, with another secret and with this job's route as well.
	for _, token := range []uint64{1, id.Token()} {
		_, err := wire.Introduce(dial(), wire.Key{1}.Secret(), wire.Route{Token: token, Purpose: wire.Rendezvous}, 1)
		expect(t, err, wire.ErrUnauthenticated)
	}
}

func TestStrangersDisturbNeitherInitNorTraffic(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, id := bounded(t), newID(t)
		pester(t, id.Address(), id)
		g, errs := make(group, len(l)), make(chan error, len(l))
		for rank := range len(l) {
			if rank == len(l)-1 {
				pester(t, id.Address(), id) // while the others wait for it
			}
			go func() {
				var err error
				g[rank], err = tutti.Init(ctx, id, len(l), rank, tutti.WithHostID(string(l[rank])))
				errs <- err
			}()
		}
		must(t, <-errs, <-errs, <-errs)

		pestered, stop := context.WithCancel(ctx)
		defer stop()
		for _, c := range g {
			go func() {
				var err error
				for over := []uint8{0}; over[0] == 0 && err == nil; {
					if pestered.Err() != nil {
						over[0] = 1
					}
					err = errors.Join(sum(ctx, c, 50_000), c.Do(ctx, tutti.AllReduce(over, over, tutti.Or)))
				}
				errs <- errors.Join(err, c.Close())
			}()
		}
		for range 10 {
			pester(t, g[0].Address(), id)
		}
		stop()
		must(t, <-errs, <-errs, <-errs)
	})
}

func TestACrowdOfSilentStrangersKeepsNoMemberOut(t *testing.T) {
	id := newID(t)
	for range 450 {
		conn, err := net.Dial("tcp", id.Address().String())
		must(t, err)
		defer conn.Close()
	}
	g, err := layout("abc").init(within(t, 8*time.Second), id) // sooner than they time out
	must(t, err)
	g.mustWork(t)
	must(t, g.each((*tutti.Comm).Close)...)
}
