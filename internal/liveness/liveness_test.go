package liveness

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const testInterval = 5 * time.Millisecond

// process stands for a process by a port of its own, which is what tells two peers apart.
type process struct {
	port        *socket.Port
	address     netip.AddrPort
	dials       atomic.Int64
	unreachable bool
	afterDial   func() // is called, unless it is nil, before a dial returns
}

func newProcess(t *testing.T) *process {
	loopback := netip.MustParseAddr("127.0.0.1")
	port, err := socket.OpenOwn([]netip.Addr{loopback}, socket.Range{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(port.Close)
	return &process{port: port, address: netip.AddrPortFrom(loopback, port.Number())}
}

// rank is an Endpoint of a communicator of two, and its Handler.
type rank struct {
	*Endpoint
	other int
	event chan struct{} // holds a value after any call of the Handler
	calls atomic.Int64

	lock     sync.Mutex
	says     string
	received string
}

func (r *rank) note() {
	r.calls.Add(1)
	select {
	case r.event <- struct{}{}:
	default:
	}
}

func (r *rank) Compose(_ int, buffer []byte) ([]byte, uint64) {
	defer r.note()
	r.lock.Lock()
	defer r.lock.Unlock()
	return append(buffer, r.says...), 0
}

func (r *rank) Receive(_ int, message []byte) {
	defer r.note()
	r.lock.Lock()
	defer r.lock.Unlock()
	r.received = string(message)
}

func (r *rank) Written(int, uint64) { r.note() }
func (r *rank) Changed(int)         { r.note() }

func (r *rank) say(text string) {
	r.lock.Lock()
	r.says = text
	r.lock.Unlock()
	r.Send(r.other)
}

func (r *rank) await(t *testing.T, what string, met func(Status) bool) Status {
	t.Helper()
	for deadline := time.After(20 * time.Second); ; {
		s := r.Status(r.other)
		if met(s) {
			return s
		}
		select {
		case <-r.event:
		case <-deadline:
			t.Fatalf("waited in vain for %s: %+v", what, s)
		}
	}
}

func (r *rank) awaitText(t *testing.T, text string) {
	t.Helper()
	r.await(t, text, func(Status) bool {
		r.lock.Lock()
		defer r.lock.Unlock()
		return r.received == text
	})
}

func hasLifelines(s Status) bool { return s.Own.Number != 0 && s.Theirs.Number != 0 }

// start makes a communicator of two processes, each of which has its own idea of the secret. Rank 0 dials.
func start(t *testing.T, processes [2]*process, secrets [2]string, interval time.Duration) (ranks [2]*rank) {
	var table topo.PeerTable
	for i, p := range processes {
		table = append(table, topo.PeerInfo{Token: wire.Random(), Incarnation: wire.Self, Addresses: []netip.AddrPort{p.address}})
		ranks[i] = &rank{Endpoint: Listen(p.port, table[i].Token, i, wire.SecretOf(secrets[i])), other: 1 - i, event: make(chan struct{}, 1)}
		t.Cleanup(ranks[i].Close)
	}
	for i, r := range ranks {
		dial := func(ctx context.Context, to int, purpose wire.Purpose, epoch uint64, _ netip.AddrPort) (net.Conn, error) {
			processes[i].dials.Add(1)
			if processes[to].unreachable {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			if processes[i].afterDial != nil {
				defer processes[i].afterDial()
			}
			route := wire.Route{Token: table[to].Token, Epoch: epoch, Purpose: purpose, Rank: int32(to)}
			return socket.Dial(ctx, table[to].Addresses, socket.Target{Secret: wire.SecretOf(secrets[i]), Route: route, From: i})
		}
		limits := Limits{Suspicion: time.Minute, Silence: time.Minute, Repairable: time.Minute}
		r.Start(Config{Peers: table, Limits: limits, Interval: interval, Handler: r, Dial: dial})
	}
	ranks[0].Watch(1, DialToVerify)
	ranks[1].Watch(0, DialLater)
	return ranks
}

// connected makes a communicator with a secret of its own, and waits for its lifelines.
func connected(t *testing.T, processes [2]*process, secret string, interval time.Duration) [2]*rank {
	ranks := start(t, processes, [2]string{secret, secret}, interval)
	for _, r := range ranks {
		r.await(t, "lifelines", func(s Status) bool { return s.Heard && hasLifelines(s) })
	}
	return ranks
}

func twoProcesses(t *testing.T) [2]*process { return [2]*process{newProcess(t), newProcess(t)} }

// inside runs a function on the peer behind a rank's channel.
func (r *rank) inside(use func(*peer)) { r.with(r.other, func(c *channel) { use(c.peer) }) }

func TestCommunicatorsWithDifferentSecretsShareTheirConnections(t *testing.T) {
	processes := twoProcesses(t)
	first := connected(t, processes, "first", time.Hour)
	dials := processes[0].dials.Load() + processes[1].dials.Load()
	second := connected(t, processes, "second", time.Hour)
	first[0].say("one")
	second[0].say("two")
	first[1].awaitText(t, "one")
	second[1].awaitText(t, "two")
	if now := processes[0].dials.Load() + processes[1].dials.Load(); dials != 3 || now != dials {
		t.Errorf("%d dials for the first communicator, and %d for both", dials, now)
	}
}

func TestAChannelDoesNotOpenWithoutItsSecret(t *testing.T) {
	processes := twoProcesses(t)
	genuine := connected(t, processes, "shared", testInterval)
	mixed := start(t, processes, [2]string{"right", "wrong"}, testInterval)
	mixed[0].say("private")
	for i := range 2 { // these come behind both requests to open, and behind any answer to them
		genuine[i].say("done")
		genuine[1-i].awaitText(t, "done")
	}
	for _, r := range mixed {
		s := r.await(t, "lateness", func(s Status) bool { return s.Quiet > 4*testInterval })
		r.lock.Lock()
		if s.Heard || r.received != "" {
			t.Errorf("received %q, with %+v", r.received, s)
		}
		r.lock.Unlock()
	}
}

func TestAPairWorksIfOnlyOneCanDial(t *testing.T) {
	processes := twoProcesses(t)
	processes[0].unreachable = true
	ranks := connected(t, processes, "secret", time.Hour)
	if own, theirs := ranks[1].Status(0).Own, ranks[0].Status(1).Theirs; own != theirs {
		t.Errorf("the owner sees the lifeline as %+v, and the witness as %+v", own, theirs)
	}
}

func TestTheLatestMessageFollowsABrokenConnection(t *testing.T) {
	ranks := connected(t, twoProcesses(t), "secret", testInterval)
	for _, text := range []string{"a", "b", "c"} {
		ranks[0].inside(func(p *peer) {
			for _, conn := range p.connections {
				_ = conn.socket.Close()
			}
		})
		ranks[0].say(text)
		ranks[1].awaitText(t, text)
	}
}

func TestARevocationHidesTheEndFromOneCommunicatorOnly(t *testing.T) {
	processes := twoProcesses(t)
	revoked, kept := connected(t, processes, "first", time.Hour), connected(t, processes, "second", time.Hour)
	number := kept[1].Status(0).Theirs.Number
	revoked[0].Revoke(1)
	if own := revoked[0].Status(1).Own; own.Number != 0 {
		t.Errorf("the owner still has %+v", own)
	}
	kept[0].inside(func(p *peer) {
		p.replacedAtOnce = true
		_ = p.own.socket.Close() // as the kernel does when the process ends
	})
	if s := kept[1].await(t, "the end", func(s Status) bool { return s.Ended }); s.Theirs.Number != number {
		t.Errorf("lifeline %d ended, and not %d", s.Theirs.Number, number)
	}
	if s := revoked[1].Status(0); s.Ended || s.Theirs.Number != 0 {
		t.Errorf("a revoked lifeline counts: %+v", s)
	}
}

func TestARevokedLifelineIsReplacedWhileTheRankIsHeard(t *testing.T) {
	ranks := connected(t, twoProcesses(t), "secret", testInterval)
	old := ranks[0].Status(1).Own.Number
	ranks[0].Revoke(1)
	s := ranks[1].await(t, "a new lifeline", func(s Status) bool { return s.Theirs.Number > old || s.Ended })
	if s.Ended {
		t.Errorf("the replacement looked like a death: %+v", s)
	}
}

func TestAClosedRankIsRefusedAndLateWhileItsProcessIsHeard(t *testing.T) {
	processes := twoProcesses(t)
	closing, staying := connected(t, processes, "first", testInterval), connected(t, processes, "second", testInterval)
	closing[0].Close()
	s := closing[1].await(t, "the refusal", func(s Status) bool { return s.Refusal != nil && s.Quiet > 10*testInterval })
	if s.Ended {
		t.Errorf("a Close looked like a death: %+v", s)
	}
	staying[0].say("still here")
	staying[1].awaitText(t, "still here")
	if s := staying[1].Status(0); s.Refusal != nil {
		t.Errorf("the other communicator was refused too: %+v", s)
	}
}

func TestATombstoneAnswersWithOrWithoutAConnection(t *testing.T) {
	for _, shared := range []bool{false, true} {
		processes := twoProcesses(t)
		if shared {
			connected(t, processes, "another", testInterval)
		}
		ranks := connected(t, processes, "secret", testInterval)
		ranks[0].LeaveTombstone([]byte("evicted"))
		ranks[1].awaitText(t, "evicted")
	}
}

func TestHeartbeatsDoNotReachAnIdleCommunicator(t *testing.T) {
	processes := twoProcesses(t)
	idle, busy := connected(t, processes, "idle", time.Hour), connected(t, processes, "busy", testInterval)
	// Two round trips on the shared connection leave no message of the start on its way.
	for _, text := range []string{"first", "second"} {
		for i := range 2 {
			busy[i].say(text)
			busy[1-i].awaitText(t, text)
		}
	}
	before := idle[0].calls.Load() + idle[1].calls.Load()
	var began, heardAt time.Duration
	idle[0].inside(func(p *peer) { began = p.clock })
	for deadline := time.Now().Add(20 * time.Second); heardAt < began+40*testInterval; time.Sleep(testInterval) {
		if time.Now().After(deadline) {
			t.Fatal("no heartbeats came")
		}
		idle[0].inside(func(p *peer) { heardAt = p.heardAt })
	}
	const underWay = 4 // each end may still have been about to hear of each lifeline
	if calls := idle[0].calls.Load() + idle[1].calls.Load() - before; calls > underWay {
		t.Errorf("the Handlers were called %d times", calls)
	}
}

func TestARequestForALifelineThatComesDuringADialIsNotLost(t *testing.T) {
	processes := twoProcesses(t)
	processes[0].unreachable = true
	// The dials of lifelines, which follow that of the control connection, return only once the owner has asked again.
	askedAgain := make(chan struct{})
	processes[0].afterDial = func() {
		if processes[0].dials.Load() > 1 {
			<-askedAgain
		}
	}
	ranks := start(t, processes, [2]string{"secret", "secret"}, time.Hour)
	first := ranks[1].await(t, "a lifeline", func(s Status) bool { return s.Own.Number != 0 }).Own
	ranks[1].inside(func(p *peer) {
		p.ownIsStale = true
		p.makeLifelines()
	})
	ranks[1].say("behind the request")
	ranks[0].awaitText(t, "behind the request")
	close(askedAgain)
	ranks[1].await(t, "its replacement", func(s Status) bool { return s.Own.Number > first.Number })
}

func TestTheCommunicatorThatWouldFailSoonestPacesADial(t *testing.T) {
	p := &peer{channels: make(map[channelID]*channel), clock: time.Second}
	add := func(limit time.Duration, heard bool) *channel {
		e := &Endpoint{config: Config{Limits: Limits{Silence: limit, Repairable: limit}}}
		c := &channel{channelID: channelID{local: uint64(limit)}, endpoint: e, peer: p, heard: heard}
		p.channels[c.channelID] = c
		return c
	}
	tooLate, unheard, short, long := add(time.Millisecond, true), add(2*time.Second, false), add(4*time.Second, true), add(time.Minute, true)
	attempt := p.newAttempt(wire.Monitor)
	if !slices.Equal(attempt.sponsors, []*channel{short, long, unheard, tooLate}) || attempt.limit != 3*time.Second {
		t.Errorf("the first sponsor has %+v, and the dial has %v", attempt.sponsors[0].endpoint.config.Limits, attempt.limit)
	}
}

func TestTheEndOfALifelineDoesNotOvertakeTheLastMessage(t *testing.T) {
	ranks := connected(t, twoProcesses(t), "secret", time.Hour)
	ranks[1].lock.Lock() // which holds up the reader of the control connection
	ranks[0].say("last words")
	ranks[0].inside(func(p *peer) {
		p.replacedAtOnce = true
		_ = p.own.socket.Close()
	})
	ranks[1].await(t, "the lifeline's end", func(Status) (ended bool) {
		ranks[1].with(0, func(c *channel) {
			if ended = c.peer.theirs.ended; c.status().Ended && !c.peer.theirs.longEnded {
				t.Error("the end was reported while a message was unread")
			}
		})
		return ended
	})
	ranks[1].lock.Unlock()
	ranks[1].awaitText(t, "last words")
	ranks[1].await(t, "the report of the end", func(s Status) bool { return s.Ended })
}
