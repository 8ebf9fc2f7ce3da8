package cuda

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

func TestClosingWithAnUnmatchedReceiveOnAStreamLetsPeersGoOn(t *testing.T) {
	for _, l := range []layout{"aaa", "aAa", "abb"} {
		t.Run(string(l), func(t *testing.T) {
			onFakes(t, l, func(w *world) {
				data, unwanted := w.upload(w.alloc(8), bytes.Repeat([]byte{byte(w.Rank() + 5)}, 8)), w.alloc(8)
				if w.Rank() == 0 {
					step := w.newLatch()
					first := w.enqueue(tutti.Broadcast(data, data, 0), tutti.Recv(unwanted, 1, 9))
					behind := w.enqueue(tutti.Recv(unwanted, 2, 9))
					w.follow(step)
					w.collect("broadcast 1")
					w.collect("broadcast 2")
					w.want(w.Close(), tutti.ErrClosed)
					w.want(first.Wait(w.ctx), tutti.ErrClosed)
					w.want(behind.Wait(w.ctx), tutti.ErrClosed)
					w.goesOn(step)
					w.post("closed", "")
					return
				}
				w.must(w.enqueue(tutti.Broadcast(data, data, 0)).Wait(w.ctx))
				w.post([]string{1: "broadcast 1", "broadcast 2"}[w.Rank()], "")
				w.collect("closed")
				time.Sleep(50 * time.Millisecond) // so that a failure would have spread
				other := 3 - w.Rank()
				w.must(w.enqueue(tutti.Send(data, other, 0), tutti.Recv(unwanted, other, 0)).Wait(w.ctx))
				w.drain()
				w.holds(unwanted, 5)
			})
		})
	}
}

func TestRecvAnyRefusesDeviceMemory(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		err := w.Do(w.ctx, tutti.RecvAny(w.alloc(8), 0, nil))
		w.want(err, tutti.ErrInvalidArgument)
		if !strings.Contains(err.Error(), "only host memory") {
			w.Error(err)
		}
		w.want(w.Do(w.ctx, tutti.RecvAny([]byte{}, 0, nil), tutti.Send(w.alloc(8), 0, 1)), tutti.ErrInvalidArgument)
	})
}

func TestRecvAnyKeepsItsPlaceBehindAReceiveOnAStream(t *testing.T) {
	onFakes(t, "abc", func(w *world) {
		switch w.Rank() {
		case 0:
			first, second, third, l := w.alloc(1), []byte{0}, []byte{0}, w.newLatch()
			w.submit(gpu.Command{Kind: gpu.WaitValue, Src: l.at, Value: 1})
			queued := w.enqueue(tutti.Recv(first, 1, 0))
			wildcard := w.Start(w.ctx, tutti.RecvAny(second, 0, nil))
			named := w.Start(w.ctx, tutti.Recv(third, 1, 0))
			w.collect("sent")
			time.Sleep(20 * time.Millisecond) // so that a receive which overtook would have its message
			l.Store(1)
			w.must(queued.Wait(w.ctx), wildcard.Wait(w.ctx), named.Wait(w.ctx))
			w.drain()
			if got := bytes.Join([][]byte{w.download(first), second, third}, nil); !bytes.Equal(got, []byte{1, 2, 3}) {
				w.Errorf("got %v", got)
			}
		case 1:
			w.must(w.Do(w.ctx, tutti.Send([]byte{1}, 0, 0), tutti.Send([]byte{2}, 0, 0), tutti.Send([]byte{3}, 0, 0)))
			w.post("sent", "")
		}
	})
}
