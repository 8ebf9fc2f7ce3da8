package member

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	interval = 10 * time.Millisecond
	silence  = 6 * interval
	// Faults occur until healing, and after it the ranks get until giveUp to finish.
	healing = 5 * silence
	giveUp  = healing + 40*silence
)

type event struct {
	at    time.Duration
	order int
	run   func()
}

type events []event

func (q events) Len() int { return len(q) }
func (q events) Less(i, j int) bool {
	return q[i].at < q[j].at || q[i].at == q[j].at && q[i].order < q[j].order
}
func (q events) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *events) Push(e any)   { *q = append(*q, e.(event)) }
func (q *events) Pop() (e any) {
	e, *q = (*q)[len(*q)-1], (*q)[:len(*q)-1]
	return e
}

// call is one decision, as the ranks' programs see it.
type call struct {
	topic  Topic
	number uint64
}

// world runs the real Machine for each rank, over a network that a seed misbehaves.
type world struct {
	random *rand.Rand
	now    time.Duration
	queue  events
	queued int
	ranks  []*simulated
	script []call

	loss       float64
	delay      time.Duration
	cutUntil   map[[2]int]time.Duration // from, to
	forgeUntil map[[2]int]time.Duration // a firewall answers in place of the cut, with refusals and resets
	proxied    bool                     // every connection goes through a proxy
	onlyKills  bool

	yes, voted map[call]Set
	outcomes   map[call]Outcome
	violation  error
	// allowFalseDeaths lets a planted fault declare a living rank dead, and run on until it gives two outcomes.
	allowFalseDeaths bool
}

type simulated struct {
	*Machine
	*world
	exited        bool
	pausedUntil   time.Duration
	announced     uint64
	told          map[int]uint64 // the last version sent to each neighbour
	flushing      bool
	ticking       bool // a tick is scheduled
	peers         map[int]*peer
	lastHeartbeat time.Duration
	dialed        uint64 // how many lifelines it has dialed
	next          int    // in the script
	waiting       bool
}

func (w *world) after(delay time.Duration, run func()) {
	w.queued++
	heap.Push(&w.queue, event{w.now + delay, w.queued, run})
}

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(limit)))
}
func (w *world) chance(p float64) bool { return w.random.Float64() < p }
func (w *world) cut(from, to int) bool { return w.now < w.cutUntil[[2]int{from, to}] }

func (w *world) forges(from, to int) bool {
	return w.cut(from, to) && w.now < w.forgeUntil[[2]int{from, to}]
}

func (w *world) violate(format string, args ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf("at %v: "+format, append([]any{w.now}, args...)...)
	}
}

// act runs something on a rank, which must wait while it is paused.
func (r *simulated) act(delay time.Duration, run func(now time.Duration)) {
	r.after(delay, func() {
		switch now := r.world.now; {
		case r.exited:
		case now < r.pausedUntil:
			r.act(r.pausedUntil-now+r.upTo(time.Millisecond), run)
		default:
			run(now)
			r.follow(now)
		}
	})
}

func (r *simulated) send(now time.Duration, to int) {
	receiver, message := r.ranks[to], r.Message(to)
	r.told[to] = r.version
	r.peer(to).resend = !r.transmit(now, to, func(now time.Duration) {
		if receiver.Receive(now, r.Rank, &message) {
			receiver.send(now, r.Rank)
		}
	})
}

// tell sends to the neighbours that are owed something, or to all that lack the latest version.
func (r *simulated) tell(now time.Duration, all bool) {
	r.announced, r.flushing = r.version, false
	for _, n := range r.neighbours {
		if !r.dead.Has(n.rank) && (all && r.told[n.rank] < r.version || r.Owed(n.rank) > r.told[n.rank]) {
			r.send(now, n.rank)
		}
	}
}

// needsTick reports whether the rank is busy. An idle one gets no ticks, and must make progress all the same.
func (r *simulated) needsTick() bool {
	return r.NeedsTick() || slices.ContainsFunc(r.neighbours, func(n *neighbour) bool {
		return !r.dead.Has(n.rank) && r.told[n.rank] < r.version
	})
}

func (r *simulated) tick(now time.Duration) {
	r.ticking = false
	for _, n := range r.neighbours {
		r.observe(now, n.rank)
	}
	r.Tick(now)
	r.tell(now, true)
}

func (r *simulated) vote(now time.Duration) {
	c, yes, accused := r.script[r.next], r.chance(0.97), Set("")
	r.voted[c] = r.voted[c].With(r.Rank)
	if yes {
		r.yes[c] = r.yes[c].With(r.Rank)
	}
	if c.topic == Repair && !r.onlyKills && r.chance(0.05) {
		accused = accused.With(r.random.IntN(r.Size))
	}
	r.waiting = true
	r.Vote(now, c.topic, c.number, yes, accused)
}

func (r *simulated) finished() bool { return r.next == len(r.script) }

// follow checks what the rank has decided, and moves its program on.
func (r *simulated) follow(now time.Duration) {
	for _, rank := range slices.Collect(r.ToRevoke()) {
		r.revoke(now, rank)
	}
	for t := range topics {
		if p := &r.logs[t]; p.decided > 0 {
			r.check(call{t, p.decided}, Outcome{p.lastYes == p.decided, p.members})
		}
	}
	for rank := range r.dead.All() {
		if !r.ranks[rank].exited && !r.allowFalseDeaths {
			r.violate("rank %d takes rank %d for dead, and it is alive", r.Rank, rank)
		}
	}
	if r.waiting {
		c := r.script[r.next]
		if outcome, decided := r.Outcome(c.topic, c.number); r.Evicted(r.Rank) {
			r.waiting, r.next = false, len(r.script)
		} else if decided {
			r.check(c, outcome)
			r.waiting, r.next = false, r.next+1
		}
		switch {
		case r.waiting:
		case !r.finished():
			r.act(r.upTo(2*interval), r.vote)
		case r.chance(0.5):
			r.leave(now)
		}
	}
	if !r.ticking && r.needsTick() {
		r.ticking = true
		r.act(interval, r.tick)
	}
	if r.announced != r.version && !r.flushing {
		r.flushing = true
		r.act(r.upTo(time.Millisecond), func(now time.Duration) { r.tell(now, false) })
	}
}

func (r *simulated) leave(now time.Duration) {
	r.Leave(now)
	r.tell(now, true)
	r.exit()
}

func (r *simulated) check(c call, got Outcome) {
	first, known := r.outcomes[c]
	switch {
	case known && got != first:
		r.violate("two outcomes of %+v: %+q, and on rank %d %+q", c, fmt.Sprint(first), r.Rank, fmt.Sprint(got))
	case known:
	case got.Yes && r.yes[c].Count() < r.Size:
		r.violate("%+v is yes without every rank's yes", c)
	case got.Members.Union(r.voted[c]) != r.voted[c] || c.topic == Repair && got.Members == "":
		r.violate("%+v has members that did not vote, or none", c)
	case c.topic == Repair && r.onlyKills && slices.ContainsFunc(r.ranks, func(o *simulated) bool { return !o.exited && !got.Members.Has(o.Rank) }):
		r.violate("%+v evicts a healthy rank", c)
	}
	r.outcomes[c] = got
}

func newWorld(seed uint64, plant func(*Machine)) *world {
	w := &world{
		random: rand.New(rand.NewPCG(seed, 0)), now: 1, delay: time.Millisecond, allowFalseDeaths: plant != nil,
		cutUntil: map[[2]int]time.Duration{}, forgeUntil: map[[2]int]time.Duration{},
		yes: map[call]Set{}, voted: map[call]Set{}, outcomes: map[call]Outcome{},
	}
	size, strict := 2+w.random.IntN(4), w.chance(0.1)
	if w.chance(0.06) {
		size = 6 + w.random.IntN(9) // beyond nine, not all watch each other
	}
	w.onlyKills = size <= 9 && !strict && w.chance(0.15)
	w.proxied = !w.onlyKills && w.chance(0.1)
	for number := range uint64(w.random.IntN(4)) {
		w.script = append(w.script, call{Agreement, number + 1})
	}
	w.script = append(w.script, []call{{Repair, 1}, {Repair, 2}}[:1+w.random.IntN(2)]...)
	founders := 0
	if w.chance(0.15) && !w.onlyKills { // the making of a grown communicator
		founders, w.script = 1+w.random.IntN(size), []call{{Agreement, 1}}
	}
	for rank := range size {
		config := Config{Rank: rank, Size: size, Silence: silence, Interval: interval, Strict: strict, Founders: founders}
		r := &simulated{Machine: New(config, w.now), world: w, told: map[int]uint64{}, peers: map[int]*peer{}}
		w.ranks = append(w.ranks, r)
		if plant != nil {
			plant(r.Machine)
		}
		if founders == 0 && w.chance(0.05) { // its operation failed, and it goes straight to the repair
			r.next = slices.Index(w.script, call{Repair, 1})
		}
		r.act(w.upTo(time.Millisecond), r.heartbeat)
		r.act(interval+w.upTo(2*silence), r.vote)
	}
	w.after(interval*3/2, w.planFaults) // once the ranks have their lifelines
	return w
}

func (w *world) planFaults() {
	if !w.onlyKills {
		w.loss, w.delay = []float64{0, 0.05, 0.4}[w.random.IntN(3)], []time.Duration{time.Millisecond, interval, silence}[w.random.IntN(3)]
	}
	for range w.random.IntN(len(w.ranks) + 3) {
		w.after(w.upTo(healing-silence), w.injectFault)
	}
}

func (w *world) injectFault() {
	r, until := w.ranks[w.random.IntN(len(w.ranks))], min(healing, w.now+w.upTo(4*silence))
	switch kind := w.random.IntN(8); {
	case w.onlyKills || kind < 2:
		r.exit()
	case kind == 2:
		r.pausedUntil = max(r.pausedUntil, until)
	case kind == 3:
		r.act(0, r.leave)
	default:
		side, oneWay, leaky, rejects := w.random.Uint64(), kind == 4, kind == 5, w.chance(0.5)
		for from := range w.ranks {
			for to := range w.ranks {
				if a, b := side>>from&1, side>>to&1; a != b && (!oneWay || a == 0) && (!leaky || w.chance(0.6)) {
					w.cutUntil[[2]int{from, to}] = until
					if rejects {
						w.forgeUntil[[2]int{from, to}] = until
					}
				}
			}
		}
	}
}

// stuck returns a rank that has not finished, and has no excuse.
func (w *world) stuck() *simulated {
	for _, r := range w.ranks {
		if r.exited || r.finished() {
			continue
		}
		if w.now < giveUp || w.onlyKills {
			return r
		}
		// A rank that went unseen counts as silent for good, and may leave the living too few.
		living := setWhere(len(w.ranks), func(rank int) bool { return !w.ranks[rank].exited && !r.Evicted(rank) })
		if r.majority(living) {
			return r
		}
	}
	return nil
}

func (w *world) run() error {
	for w.violation == nil && w.stuck() != nil {
		if w.now >= giveUp {
			r := w.stuck()
			w.violate("rank %d is stuck in %+v, with %+q", r.Rank, w.script[r.next], fmt.Sprintf("%+v", r.state))
			break
		}
		e := heap.Pop(&w.queue).(event)
		w.now = e.at
		e.run()
	}
	return w.violation
}
