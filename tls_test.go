package tutti_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

func TestATLSJobOutlivesResetsAWrongSecretAndAReplay(t *testing.T) {
	ctx := bounded(t)
	t.Setenv("TUTTI_FAULTS", "tcp.reset rank=1 p=0.2 seed=1")
	opts := []tutti.Option{tutti.WithTLS(true), tutti.WithSecret("right"), tutti.WithTransports("tcp"), tutti.WithInterfaces("lo"), tutti.WithLogLevel(8)}
	id, comms := newID(t, opts...), make([]*tutti.Comm, 3)
	_, err := tutti.Init(ctx, id, 3, 0, tutti.WithInterfaces("lo"))
	expect(t, err, tutti.ErrInvalidUsage, "TUTTI_TLS is on at only one end")
	must(t, inParallel(3, func(rank int) (err error) {
		comms[rank], err = tutti.Init(ctx, id, 3, rank, opts...)
		return err
	})...)
	found, err := status.AskLocally(ctx, os.Getpid(), false)
	must(t, err)

	right, wrong := wire.SecretOf("right"), wire.SecretOf("wrong")
	right.TLS, wrong.TLS = true, true
	dial := func() net.Conn {
		conn, err := net.Dial("tcp", found[0].Ranks[0].Address)
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	_, err = wire.Introduce(dial(), wrong, status.Route, 0)
	expect(t, err, wire.ErrUnauthenticated)
	_, err = wire.Introduce(dial(), wire.SecretOf("right"), status.Route, 0)
	expect(t, err, wire.IncompatibleError{TLS: true})

	var said bytes.Buffer
	conn := dial()
	_, err = wire.Introduce(struct {
		io.Reader
		io.Writer
	}{conn, io.MultiWriter(conn, &said)}, right, status.Route, 0)
	must(t, err)
	_, err = wire.StartTLS(conn, wrong, true)
	if !errors.Is(err, wire.ErrUnauthenticated) { // as one who had relayed that handshake would try
		t.Errorf("TLS with another key gave %v", err)
	}
	conn = dial()
	_, err = conn.Write(said.Bytes())
	answer, _ := io.ReadAll(conn)
	must(t, err)
	if len(answer) != 32 || !bytes.HasSuffix(answer, make([]byte, 8)) {
		t.Errorf("a replay got %x, want a greeting and a refusal", answer)
	}

	must(t, inParallel(3, func(rank int) (err error) {
		for _, count := range []int{1, 1000, 300_000, 1, 50_000, 1, 1, 1} {
			err = errors.Join(err, sum(ctx, comms[rank], count))
		}
		return errors.Join(err, comms[rank].Close())
	})...)
	if comms[1].Links()[0].Stats.Recoveries+comms[1].Links()[1].Stats.Recoveries == 0 {
		t.Error("no link was reset")
	}
}
