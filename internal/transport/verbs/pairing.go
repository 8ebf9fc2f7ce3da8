package verbs

import (
	"net/netip"
	"slices"
)

// maxRails is the most rails in a stream, and so the number of keys that an offer has room for.
const maxRails = 16

// maxCandidates bounds the queue pairs that one round makes.
const maxCandidates = 64

// pair is a port of the dialer and one of the acceptor, by their indices in the two ends' greetings.
type pair [2]int

// pairing decides which pairs of ports two ranks try, and which they keep. Both ends run it on the same facts.
//
// Hosts of one kind are cabled alike, so the ports with the same place in the order of PCI addresses are on one rail.
// Such a pair works on any fabric, and on most it crosses the fewest switches. Addresses say little, since on a routed
// fabric each port has a subnet of its own. A round tries its pairs all at once, and later rounds make up for what has failed.
type pairing struct {
	ports [2][]portFacts
	round int
	tried []pair
	kept  []pair
}

// rounds says, for each round, whether it wants a pair.
var rounds = []func(p *pairing, c pair, a, b *portFacts) bool{
	// The rails that either end has taken.
	func(p *pairing, c pair, a, b *portFacts) bool { return p.onOneRail(c) && (a.Taken || b.Taken) },
	// If none of those works, all the other rails, so that they share the load.
	func(p *pairing, c pair, _, _ *portFacts) bool { return p.kept == nil && p.onOneRail(c) },
	// Across rails, for hosts that are not cabled alike.
	func(p *pairing, _ pair, a, b *portFacts) bool {
		return a.Taken && b.Taken || p.kept == nil && (a.Taken || b.Taken) && !a.Slow && !b.Slow
	},
	// Anything else, slow ports included.
	func(p *pairing, _ pair, _, _ *portFacts) bool { return p.kept == nil },
}

// next returns the pairs to try now, or nil if there are no more.
func (p *pairing) next() (candidates []pair) {
	for ; p.round < len(rounds) && candidates == nil && len(p.kept) < maxRails; p.round++ {
		for i := range p.ports[0] {
			for j := range p.ports[1] {
				c, a, b := pair{i, j}, &p.ports[0][i], &p.ports[1][j]
				if a.suits(b) && p.isFree(c) && !slices.Contains(p.tried, c) && rounds[p.round](p, c, a, b) {
					candidates = append(candidates, c)
				}
			}
		}
	}
	slices.SortStableFunc(candidates, func(x, y pair) int { return p.ownPortsIn(y) - p.ownPortsIn(x) })
	candidates = candidates[:min(len(candidates), maxCandidates)]
	p.tried = append(p.tried, candidates...)
	return candidates
}

// keep takes a pair that works, unless one of its ports is in use already.
func (p *pairing) keep(c pair) bool {
	if !p.isFree(c) || len(p.kept) == maxRails {
		return false
	}
	p.kept = append(p.kept, c)
	return true
}

func (p *pairing) isFree(c pair) bool {
	return !slices.ContainsFunc(p.kept, func(k pair) bool { return k[0] == c[0] || k[1] == c[1] })
}

// suits reports whether two ports could reach each other.
func (a *portFacts) suits(b *portFacts) bool {
	isIPv4 := func(p *portFacts) bool { return netip.AddrFrom16(p.GID).Is4In6() }
	return a.Up && b.Up && a.Ethernet == b.Ethernet && isIPv4(a) == isIPv4(b)
}

// onOneRail reports whether two fast ports have the same place. If one host lacks an adapter, only the names still tell.
func (p *pairing) onOneRail(c pair) bool {
	a, b := &p.ports[0][c[0]], &p.ports[1][c[1]]
	switch {
	case a.Slow || b.Slow:
		return false
	case p.count(0, isFast) == p.count(1, isFast):
		return c[0] == c[1]
	}
	return a.Name == b.Name
}

func isFast(p *portFacts) bool { return !p.Slow }
func isOwn(p *portFacts) bool  { return p.Own }

func (p *pairing) count(end int, counts func(*portFacts) bool) (n int) {
	for i := range p.ports[end] {
		if counts(&p.ports[end][i]) {
			n++
		}
	}
	return n
}

func (p *pairing) ownPortsIn(c pair) (n int) {
	for end, i := range c {
		if p.ports[end][i].Own {
			n++
		}
	}
	return n
}

// grade counts the two ends' own ports among the kept pairs, from 1.
func (p *pairing) grade() int {
	grade := 1
	for _, c := range p.kept {
		grade += p.ownPortsIn(c)
	}
	return grade
}

// bestGrade returns the grade that there could be if all ports were up.
func (p *pairing) bestGrade() int {
	return 1 + min(p.count(0, isOwn), p.count(1, isFast), maxRails) + min(p.count(1, isOwn), p.count(0, isFast), maxRails)
}

// hopedGrade returns the grade that there would be if every pair that is tried worked.
func (p pairing) hopedGrade() int {
	for candidates := p.next(); len(candidates) > 0; candidates = p.next() {
		for _, c := range candidates {
			p.keep(c)
		}
	}
	return p.grade()
}
