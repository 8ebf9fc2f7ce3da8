package gpu

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// collective is one among the GPUs of a host. When their streams have got there, the ranks show each other where their
// buffers are. The first rank on each GPU then launches one kernel for all ranks there, since processes would have to
// take turns on it. A barrier says that all kernels have ended.
type collective struct {
	*batch
	unpaced
	op     operation.Call
	own    signal
	stage  int
	factor func() float64
	part   engine.Op

	postings               []uint64 // this rank's, and then every rank's
	room                   []uint64 // for its job, if it launches
	begun, launched, ended uint32
}

// posting is what a rank shows. In a V form its blocks follow: those of the destination, and those of the source.
type posting struct {
	dst, src Ref
	factor   float64
}

const postingWords = int(unsafe.Sizeof(posting{})) / 8

// The stages of a direct operation.
const (
	arriving = iota
	showing
	launching
	leaving
)

func (b *batch) addCollective(o *operand, own signal) (engine.Program, error) {
	m := b.member
	o.Direct = true
	p := &collective{batch: b, op: o.Call, own: own, factor: b.fetchFactor(o)}
	p.postings = make([]uint64, (1+m.Size)*p.width())
	posted := p.posting(-1)
	if o.Kind.Vector() {
		copy(p.blocks(-1, 0), o.dst.blocks)
		copy(p.blocks(-1, 1), o.src.blocks)
	}
	abroad := slices.ContainsFunc(m.launchers, func(rank int) bool { return m.peers[rank].Process != m.own.Process })
	overwritten := o.InPlace && in(allToAll, o.Kind) // before all of it has been read
	var err error
	if posted.src, err = b.show(&o.src, abroad, overwritten, true); err != nil {
		return nil, err
	}
	if posted.dst, err = b.show(&o.dst, abroad, false, false); err != nil {
		return nil, err
	}
	p.begun = b.mark()
	if m.launches() {
		var launch Launch
		if launch, p.room, err = b.newLaunch(m.gate, m.jobWords(o.Op)); err != nil {
			return nil, err
		}
		b.await(own, 1)
		p.launched = b.run(kernelFor(&o.Call), p.blocksToLaunch(), launch)
	}
	// The last kernel to touch these buffers may be another GPU's. And one that ran past a closed gate proves nothing.
	b.await(own, released)
	if bounced := posted.dst.Address; bounced != o.dst.at {
		b.copyBlocks(o.dst.at, bounced, o.dst.blocks, 0, math.MaxInt)
		p.ended = b.mark()
	}
	return p, nil
}

// show returns a reference to a buffer. Abroad says that another process will follow it. If that cannot be, or if
// the buffer must be copied anyway, it is to spare memory instead, which for a source is filled first.
func (b *batch) show(s *side, abroad, mustCopy, source bool) (ref Ref, err error) {
	extent, _ := s.measure()
	ref = Ref{Address: s.at, Base: s.at}
	if extent > 0 && abroad && !mustCopy {
		ref, err = b.device.Export(s.allocation, s.at)
	}
	if extent == 0 || err == nil && !mustCopy {
		return ref, nil
	}
	spare, err := b.borrow(&b.device.spare, extent)
	if err != nil {
		return ref, err
	}
	if source {
		b.copyBlocks(spare.At, s.at, s.blocks, 0, math.MaxInt)
	}
	if !abroad {
		return Ref{Address: spare.At, Base: spare.At}, nil
	}
	return b.device.exportBlock(spare)
}

func kernelFor(c *operation.Call) Kernel {
	if c.Kind.Reduces() {
		return Kernel{ReduceFamily, c.Type}
	}
	return Kernel{Family: CopyFamily}
}

func (p *collective) blocksToLaunch() int {
	bytes, n := int(p.op.Count)*p.op.Type.Size(), p.member.Size
	switch {
	case p.op.Kind.Pairwise(): // the other ranks' counts are not known yet
		return p.device.driver.Width()
	case in(allToAll, p.op.Kind):
		return p.device.blocksFor(n*n*max(bytes, tile), tile)
	case in(dstBlocked|srcBlocked, p.op.Kind):
		return p.device.blocksFor(n*max(bytes, tile), tile)
	}
	return p.device.blocksFor(bytes, min(p.op.Type.Size(), 4)*tile/4)
}

// width is the number of words in a posting.
func (p *collective) width() int {
	if p.op.Kind.Vector() {
		return postingWords + 4*p.member.Size
	}
	return postingWords
}

// posting returns a rank's, or for -1 this rank's own.
func (p *collective) posting(rank int) *posting {
	return (*posting)(unsafe.Pointer(&p.postings[(1+rank)*p.width()]))
}

func (p *collective) blocks(rank, side int) []block {
	n := p.member.Size
	return unsafe.Slice((*block)(unsafe.Pointer(&p.postings[(1+rank)*p.width()+postingWords+2*n*side])), n)
}

// block returns what a rank's destination (side 0) or source has for another rank.
func (p *collective) block(rank, side, other int) block {
	if !in([...]uint32{dstBlocked, srcBlocked}[side], p.op.Kind) {
		other = 0
	}
	if p.op.Kind.Vector() {
		return p.blocks(rank, side)[other]
	}
	size := int(p.op.Count) * p.op.Type.Size()
	return block{other * size, size}
}

func (p *collective) Next() engine.Turn {
	switch p.stage {
	case arriving:
		if !p.poll(p.begun) {
			return p.wait()
		}
		p.stage, p.posting(-1).factor = showing, p.factor()
		p.exposed++
		p.part.Call = operation.Call{Kind: operation.AllGather, Type: elem.Uint64, Count: int64(p.width())}
		p.part.Out, p.part.In = unsafe.Pointer(p.posting(0)), unsafe.Pointer(p.posting(-1))
		return engine.Turn{Part: &p.part}
	case showing:
		if mismatch := p.checkCounts(); mismatch != nil {
			return engine.Turn{Failure: mismatch}
		}
		if p.stage = launching; p.room != nil {
			if p.writeJob(); p.err.Load() != nil {
				p.room[0] = 0 // the kernel will be let through all the same
				return p.wait()
			}
			p.raise(p.own, 1)
		}
		fallthrough
	case launching:
		if !p.poll(p.launched) {
			return p.wait()
		}
		if p.room != nil && p.member.gateClosed() {
			return p.member.cutShort()
		}
		p.stage, p.part.Call = leaving, operation.Call{Kind: operation.Barrier}
		return engine.Turn{Part: &p.part}
	}
	if p.raise(p.own, released); !p.poll(p.ended) {
		return p.wait()
	}
	p.exposed--
	return engine.Turn{Done: true}
}

func (m *Member) gateClosed() bool { return m.own.notices != nil && m.own.notices.closed.Load() != 0 }

// cutShort is the turn of a program whose kernel may have found the gate closed.
func (m *Member) cutShort() engine.Turn {
	return engine.Turn{Failure: m.notice(errors.New("a rank took its buffers back")), Symptom: true}
}

// sends reports whether data goes from one rank to another in a collective that does not reduce.
func (p *collective) sends(from, to int) bool {
	switch root := int(p.op.Root); p.op.Kind {
	case operation.Broadcast, operation.Scatter, operation.ScatterV:
		return from == root
	case operation.Gather, operation.GatherV:
		return to == root
	}
	return true
}

// checkCounts compares the counts that only two ranks know.
func (p *collective) checkCounts() *failure.Notice {
	for pair, n := 0, p.member.Size; p.op.Kind.Pairwise() && pair < n*n; pair++ {
		from, to := pair/n, pair%n
		if sent, due := p.block(from, 1, to).size, p.block(to, 0, from).size; p.sends(from, to) && sent != due {
			const words = "in %v, rank %d sends %d %v to rank %d, which expects %d"
			size := p.op.Type.Size()
			return &failure.Notice{Cause: failure.Mismatched, Rank: from, Other: to, Detail: fmt.Sprintf(words, p.op.Kind, from, sent/size, p.op.Type, to, due/size)}
		}
	}
	return nil
}

// address returns where a block of a rank's is for this process, and holds the mapping for the script.
func (p *collective) address(rank, side, other int) Pointer {
	ref, b := [...]*Ref{&p.posting(rank).dst, &p.posting(rank).src}[side], p.block(rank, side, other)
	if b.size == 0 {
		return 0
	}
	return p.follow(p.member.peers[rank], ref) + Pointer(b.start)
}

func (b *batch) follow(owner *peer, ref *Ref) Pointer {
	if owner == b.member.own {
		return ref.Address
	}
	mapping, err := b.member.mapping(owner, ref)
	if err != nil {
		b.fail(fmt.Errorf("cannot map a peer's buffer (TUTTI_CUDA_IPC=off does without): %w", err))
		return 0
	}
	b.mappings = append(b.mappings, mapping)
	return mapping.Address(ref)
}

// writeJob writes this GPU's share: a slice of a result that all or one get, and otherwise what its own ranks get.
func (p *collective) writeJob() {
	m, j := p.member, newJob(p.room, p.op.Op)
	var local []int
	for rank := range m.Size {
		if p.op.Op == reduce.ScaledSum {
			j.weigh(p.posting(rank).factor, p.op.Type)
		}
		if m.peers[rank].GPU == m.own.GPU {
			local = append(local, rank)
		}
	}
	inputs, outputs := make([]Pointer, m.Size), make([]Pointer, 0, m.Size)
	gather := func(to, offset int) {
		for from := range inputs {
			inputs[from] = p.address(from, 1, to) + Pointer(offset)
		}
	}
	switch kind := p.op.Kind; {
	case kind == operation.AllReduce || kind == operation.Reduce:
		bytes, share := p.block(0, 1, 0).size, slices.Index(m.launchers, m.Rank)
		edge := func(i int) int { return min(bytes, (bytes/len(m.launchers)/tile+1)*tile*i) }
		gather(0, edge(share))
		for to := range m.Size {
			if kind == operation.AllReduce || to == int(p.op.Root) {
				outputs = append(outputs, p.address(to, 0, 0)+Pointer(edge(share)))
			}
		}
		j.add(edge(share+1)-edge(share), inputs, outputs)
	case kind.Reduces():
		for _, to := range local {
			gather(to, 0)
			j.add(p.block(to, 0, 0).size, inputs, append(outputs, p.address(to, 0, 0)))
		}
	default:
		p.writeCopies(&j, local)
	}
}

// writeCopies reads each source block once, however many ranks get it.
func (p *collective) writeCopies(j *job, local []int) {
	var outputs []Pointer
	for from := range p.member.Size {
		var source Pointer
		for i, to := range local {
			if p.sends(from, to) {
				if source = p.address(from, 1, to); p.address(to, 0, from) != source {
					outputs = append(outputs, p.address(to, 0, from))
				}
			}
			if in(srcBlocked, p.op.Kind) || i == len(local)-1 {
				j.add(p.block(from, 1, to).size, []Pointer{source}, outputs)
				outputs = outputs[:0]
			}
		}
	}
}
