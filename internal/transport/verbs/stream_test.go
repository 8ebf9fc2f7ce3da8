package verbs

import "testing"

func TestRailsAreLoadedBySpeed(t *testing.T) {
	s := new(Stream)
	for _, gbps := range [][2]int{{400, 100}, {300, 300}} {
		s.add(&rail{Port: Port{Gbps: gbps[0]}, theirs: endpoint{port: portFacts{Gbps: gbps[1]}}})
	}
	var counts [2]int
	for range 400 {
		i := s.chooseRail()
		s.rails[i].addLoad(incoming, slotSize)
		counts[i]++
	}
	if counts[0] < 99 || counts[0] > 101 {
		t.Errorf("the slower rail took %d of 400 reads", counts[0])
	}
}

func TestWritesMayOvertakeEachOtherWhereTheCountsWrap(t *testing.T) {
	const start = 1<<32 - 2
	s := &Stream{in: receiver{table: new(table), ring: make([]byte, 128), writes: start}, out: sender{sent: start + 100, taken: start}}
	*s.in.offer(0) = offer{after: 20, length: 1}
	for _, write := range []struct {
		kind                    uint32
		number, arrived, offers uint64
	}{{dataNotice, 3, 0, 0}, {offerNotice, 1, 0, 0}, {dataNotice, 0, 20, 1}, {dataNotice, 2, 60, 1}} {
		err := s.onNotice(noticeOf(write.kind, start+write.number), 20)
		if err != nil || s.in.arrived != write.arrived || s.in.offers != write.offers {
			t.Errorf("after %+v: %v, with %d bytes and %d offers", write, err, s.in.arrived, s.in.offers)
		}
	}
	if err := s.onNotice(noticeOf(ringCredit, start+64), 0); err != nil || s.out.taken != start+64 {
		t.Errorf("%v, and %d are taken", err, s.out.taken-start)
	}
	for what, err := range map[string]error{
		"a write over unread data":     s.onNotice(noticeOf(dataNotice, start+4), 69),
		"an empty offer":               s.onNotice(noticeOf(offerNotice, start+5), 0),
		"credit for what was not sent": s.onNotice(noticeOf(ringCredit, start+101), 0),
		"credit for no offer":          s.onNotice(noticeOf(offersCredit, 1), 0),
	} {
		if err == nil {
			t.Errorf("%s was taken", what)
		}
	}
}

func TestBusyStreamsEndUpWithEqualSharesOfThePool(t *testing.T) {
	var p pool
	for range 32 {
		p.put(make([]byte, slotSize))
	}
	var held [4]int
	takeAll := func(stream int) {
		for p.take(held[stream]) != nil {
			held[stream]++
		}
	}
	takeAll(0)
	if held[0] < 24 || held[0] == 32 {
		t.Errorf("a lone stream got %d of 32 slots", held[0])
	}
	for turn := range 400 {
		stream := turn % len(held)
		if held[stream] > 0 {
			held[stream]--
			p.put(make([]byte, slotSize))
		}
		takeAll(stream)
	}
	for _, n := range held {
		if n < 5 || n > 11 {
			t.Fatalf("the streams hold %v", held)
		}
	}
}
