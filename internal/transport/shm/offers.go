package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A zero-copy collective takes two barriers: ranks offer their buffers before the reading, and finish after it. The first use of an
// allocation adds a third, in which the ranks tell each other whether they could map it.
//
// A rank that fails cannot wait for its readers. It marks its offer as withdrawn before it gives its buffers back, and a reader looks
// at that mark after it has read. So a read that came too late never counts.

// offerRegion is written by its owner alone. Each number in it is that of a collective, so an old value is never taken for a new one.
type offerRegion struct {
	// answer says whether the owner has offered, in the last call that could be zero-copy. It is written last.
	// The fields beside it stay as they are only if every rank has offered for that call, so they are read only then.
	answer   vote
	digest   uint64
	factor   float64
	inPlace  bool
	untried  bool // one of the allocations has not been mapped before
	buffers  [2]offeredBuffer
	identity [2]memory.Identity // of the buffers' allocations; read only to map them
	_        [line - 64 - 2*unsafe.Sizeof(memory.Identity{})]byte

	finished atomic.Uint64
	verdict  vote          // says whether the owner could map all the allocations, in the last call that had untried ones
	chunks   atomic.Uint64 // counts what the owner has read in calls of several chunks
	_        [line - 24]byte

	withdrawn atomic.Uint64 // apart from the rest, so that it stays in every reader's cache
	_         [line - 8]byte
}

// What every call reads of an offer lies in one cache line.
var _ [64]byte = [unsafe.Offsetof(offerRegion{}.identity)]byte{}

// vote is a yes or a no for one collective.
type vote struct{ word atomic.Uint64 }

func (v *vote) cast(seq uint64, yes bool) {
	word := seq << 1
	if yes {
		word++
	}
	v.word.Store(word)
}

func (v *vote) read() (seq uint64, yes bool) {
	word := v.word.Load()
	return word >> 1, word&1 == 1
}

// offeredBuffer says where a buffer lies. Its serial is 0 if the buffer is empty.
type offeredBuffer struct {
	serial uint64 // of the allocation
	offset int
}

// Offers implements transport.Offers.
type Offers struct {
	self      int
	regions   []*offerRegion
	doorbells []Doorbell
	exports   exports
	mappings  mappings
	deserted  bool // a rank has left, so no later call can be zero-copy

	// The state of the open call.
	seq      uint64     // its number, or 0 if no call is open
	exported [2]*export // the allocations of this rank's buffers
	stage    offerStage
	seen     int // the ranks that the present barrier has found
	refused  bool
	accepted transport.Mapped
}

type offerStage uint8

const (
	awaitingAnswers offerStage = iota
	awaitingVerdicts
	reading
	awaitingFinish
)

// Offers returns this rank's handle on the offers of its host. There must be only one. If a peer's memory cannot be mapped, refusal is told why.
func (s *Segment) Offers(refusal func(error)) *Offers {
	o := &Offers{self: s.self, doorbells: s.doorbells}
	o.mappings = mappings{peers: make([]peerMappings, len(s.regions)), refusal: refusal}
	o.accepted.Ranks = make([]transport.MappedRank, len(s.regions))
	for _, r := range s.regions {
		o.regions = append(o.regions, &r.offer)
	}
	return o
}

// Offer implements transport.Offers.
func (o *Offers) Offer(signature *wire.Signature, src, dst []byte, inPlace bool) bool {
	own := o.regions[o.self]
	var buffers [2]offeredBuffer
	untried := false
	for i, buffer := range [2][]byte{src, dst} {
		o.exported[i] = nil
		if len(buffer) == 0 {
			continue
		}
		e := o.exports.find(i, buffer)
		if e == nil || o.deserted || e.backsOff() {
			o.Decline(signature.Seq)
			return false
		}
		if !e.mapped {
			own.identity[i], untried = e.Identity, true
		}
		o.exported[i] = e
		buffers[i] = offeredBuffer{serial: e.Serial, offset: e.Offset(unsafe.Pointer(&buffer[0]))}
	}
	own.digest, own.factor = signature.Digest, signature.Factor
	own.inPlace, own.untried = inPlace, untried
	own.buffers = buffers
	own.answer.cast(signature.Seq, true)
	ringAll(o.doorbells, o.self)
	o.seq, o.stage, o.seen = signature.Seq, awaitingAnswers, 0
	return true
}

// Decline implements transport.Offers.
func (o *Offers) Decline(seq uint64) {
	o.regions[o.self].answer.cast(seq, false)
	ringAll(o.doorbells, o.self)
}

// Settle implements transport.Offers.
func (o *Offers) Settle() (all *transport.Mapped, awaited int) {
	if o.stage == awaitingAnswers {
		for ; o.seen < len(o.regions); o.seen++ {
			switch seq, offered := o.regions[o.seen].answer.read(); {
			case seq < o.seq:
				return nil, o.seen
			case seq > o.seq || !offered: // the rank has declined, or has gone on because another has
				return o.fallBack()
			}
		}
		o.seen = 0
		if !o.readOffers() {
			return o.fallBack()
		}
	}
	if o.stage == awaitingVerdicts {
		if awaited := o.collectVerdicts(); awaited != transport.Anyone {
			return nil, awaited
		}
		if o.refused {
			return o.fallBack()
		}
	}
	return &o.accepted, transport.Anyone
}

func (o *Offers) fallBack() (*transport.Mapped, int) {
	o.endCall()
	return nil, transport.Anyone
}

func (o *Offers) endCall() {
	o.seq = 0
	if o.deserted {
		o.mappings.dropAll()
	}
}

// readOffers finds all the ranks' buffers, and moves on to the next stage. It reports false if their calls differ.
// Every rank finds that, and the staging buffer then shows them how.
func (o *Offers) readOffers() bool {
	own := o.regions[o.self]
	inPlace, untried := false, false
	for _, theirs := range o.regions {
		if theirs.digest != own.digest {
			return false
		}
		inPlace = inPlace || theirs.inPlace
		untried = untried || theirs.untried
	}
	o.accepted.InPlace = inPlace
	couldMap := true
	for rank, theirs := range o.regions {
		if rank == o.self {
			continue
		}
		src, foundSrc := o.mappings.address(rank, 0, theirs)
		dst, foundDst := o.mappings.address(rank, 1, theirs)
		o.accepted.Ranks[rank] = transport.MappedRank{Src: src, Dst: dst, Factor: theirs.factor}
		couldMap = couldMap && foundSrc && foundDst
	}
	if !untried {
		o.stage = reading
		return true
	}
	own.verdict.cast(o.seq, couldMap)
	ringAll(o.doorbells, o.self)
	o.stage, o.refused = awaitingVerdicts, false
	return true
}

// collectVerdicts returns a rank whose verdict is missing. Once it has all, it notes the outcome for this rank's allocations.
func (o *Offers) collectVerdicts() (awaited int) {
	for ; o.seen < len(o.regions); o.seen++ {
		seq, couldMap := o.regions[o.seen].verdict.read()
		if seq != o.seq {
			return o.seen
		}
		o.refused = o.refused || !couldMap
	}
	for _, e := range o.exported {
		if e != nil && !e.mapped {
			e.tried(!o.refused)
		}
	}
	o.stage, o.seen = reading, 0
	return transport.Anyone
}

// Withdrawn implements transport.Offers.
func (o *Offers) Withdrawn() (rank int) {
	sys.Fence() // the reads of the buffers come before those of the marks
	for rank, theirs := range o.regions {
		if theirs.withdrawn.Load() == o.seq {
			return rank
		}
	}
	return transport.Anyone
}

// Finish implements transport.Offers.
func (o *Offers) Finish() (awaited int) {
	if o.stage != awaitingFinish {
		o.stage = awaitingFinish
		o.regions[o.self].finished.Store(o.seq)
		ringAll(o.doorbells, o.self)
	}
	for ; o.seen < len(o.regions); o.seen++ {
		if o.regions[o.seen].finished.Load() < o.seq {
			return o.seen
		}
	}
	o.endCall()
	return transport.Anyone
}

// CountChunk implements transport.Offers.
func (o *Offers) CountChunk() { o.regions[o.self].chunks.Add(1) }

// Chunks implements transport.Offers.
func (o *Offers) Chunks() (total uint64) {
	for _, theirs := range o.regions {
		total += theirs.chunks.Load()
	}
	return total
}

// Desert implements transport.Offers.
func (o *Offers) Desert() {
	o.deserted = true
	if o.seq == 0 {
		o.endCall()
	}
}

// Withdraw implements transport.Offers. It also unmaps the peers' memory, so that the memory of a peer that has died is freed.
func (o *Offers) Withdraw() {
	if o.seq != 0 {
		o.regions[o.self].withdrawn.Store(o.seq)
		sys.Fence() // the mark comes before whatever the caller writes to its buffers
		o.seq = 0
	}
	o.mappings.dropAll()
	o.exports = exports{}
}
