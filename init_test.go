package tutti_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func TestIDHasATextFormAndHidesItsSecret(t *testing.T) {
	id := newID(t, tutti.WithIDLifetime(time.Millisecond))
	text, err := id.MarshalText()
	var back tutti.ID
	must(t, err, back.UnmarshalText(append(text, '\n')))
	if back != id {
		t.Error("the text form does not give the ID back")
	}
	expect(t, back.UnmarshalText(text[1:]), tutti.ErrInvalidArgument)

	show := func(id tutti.ID) string {
		var shown bytes.Buffer
		timeless := &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return a
		}}
		slog.New(slog.NewJSONHandler(&shown, timeless)).Info("", "id", id, "pointer", &id)
		fmt.Fprintf(&shown, "%v %+v %#v %s %x %d %v", id, &id, id, id, id, id, struct{ ID tutti.ID }{id})
		return shown.String()
	}
	clear(back[8:])
	if show(id) != show(back) {
		t.Errorf("more than the first 8 bytes show in %s", show(id))
	}
	if shown := fmt.Sprintf("%+v", tutti.WithSecret("hunter2")); strings.Contains(shown, "hunter2") {
		t.Error("an option shows its secret:", shown)
	}
}

func TestInitRefusesBadArgumentsAndTheIDStillServes(t *testing.T) {
	ctx, id := bounded(t), newID(t)
	refused := func(words string, id tutti.ID, size, rank int, opts ...tutti.Option) {
		t.Helper()
		_, err := tutti.Init(ctx, id, size, rank, opts...)
		expect(t, err, tutti.ErrInvalidArgument, words)
	}
	refused("not one that NewID", tutti.ID{}, 1, 0)
	refused("size 0", id, 0, 0)
	refused("size 1000000", id, 1_000_000, 0)
	refused("rank 2", id, 2, 2)
	refused("TUTTI_TRANSPORT", id, 2, 0, tutti.WithTransports("pigeon"))
	refused("TUTTI_IFACE", id, 2, 0, tutti.WithInterfaces("no-such-interface"))

	g, err := layout("ab").init(ctx, id)
	must(t, err)
	g.mustWork(t)
	_, err = tutti.Init(ctx, id, 2, 0)
	if err == nil || !strings.Contains(err.Error(), "has been used") {
		t.Errorf("a second use of the ID gave %v", err)
	}
	must(t, g.each((*tutti.Comm).Close)...)
}

func TestSettingsThatCannotWorkTogetherAreNamed(t *testing.T) {
	for words, odd := range map[string]tutti.Option{"TUTTI_REPRODUCIBLE": tutti.WithReproducible(true), "no transport in common": tutti.WithTransports("shm")} {
		ctx, id := bounded(t), newID(t)
		for _, err := range inParallel(2, func(rank int) error {
			_, err := tutti.Init(ctx, id, 2, rank, []tutti.Option{tutti.WithHostID("other"), odd}[rank])
			return err
		}) {
			expect(t, err, tutti.ErrInvalidUsage, words)
		}
	}
}

func TestRanksThatDifferInTuningSettleOnOnePlan(t *testing.T) {
	ctx, id := bounded(t), newID(t)
	options := []tutti.Option{tutti.WithTransports("tcp"), tutti.WithAlgorithm("tree"), tutti.WithAlgorithm("grid"), tutti.WithChunkSize(64)}
	must(t, inParallel(len(options), func(rank int) error {
		c, err := tutti.Init(ctx, id, len(options), rank, options[rank])
		if err != nil {
			return err
		}
		defer c.Close()
		return sum(ctx, c, 1001)
	})...)
}

func TestInitsContextGovernsOnlyInit(t *testing.T) {
	ctx, cancel := context.WithCancel(bounded(t))
	g, err := layout("aab").init(ctx, newID(t))
	cancel()
	must(t, err)
	g.mustWork(t)
	must(t, g.each((*tutti.Comm).Close)...)
}

func TestInitFromEnvSaysWhatToSetAndMayBeRepeated(t *testing.T) {
	ctx := bounded(t)
	_, err := tutti.InitFromEnv(ctx, tutti.WithSize(1))
	expect(t, err, tutti.ErrInvalidUsage, "tutti run", "TUTTI_SIZE")

	// Another loopback address keeps the number from being handed out meanwhile.
	holder, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer holder.Close()
	t.Setenv("TUTTI_RENDEZVOUS", fmt.Sprint("127.0.0.2:", holder.Addr().(*net.TCPAddr).Port))
	t.Setenv("TUTTI_SECRET", "a secret")
	t.Setenv("TUTTI_SIZE", " 3 ")
	must(t, inParallel(3, func(rank int) error {
		for range 20 {
			c, err := tutti.InitFromEnv(ctx, tutti.WithRank(rank))
			if err != nil {
				return err
			}
			defer c.Close()
			if err := sum(ctx, c, 10); err != nil {
				return err
			}
		}
		return nil
	})...)
}

func FuzzIDs(f *testing.F) {
	id := newID(f)
	f.Add(id[:])
	f.Fuzz(func(t *testing.T, data []byte) {
		var id tutti.ID
		_ = id.UnmarshalText(data)
		copy(id[:], data)
		// The size is refused after the ID has been read, and before anything is dialed.
		if _, err := tutti.Init(t.Context(), id, 0, 0); !errors.Is(err, tutti.ErrInvalidArgument) {
			t.Errorf("got %v", err)
		}
	})
}
