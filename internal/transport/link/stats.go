package link

import (
	"slices"
	"sync"
	"time"
)

// Timing counts the outcomes of something that takes time.
type Timing struct {
	Successes, Failures    int
	Least, Greatest, Total time.Duration
}

// Record counts one outcome.
func (t *Timing) Record(success bool, began time.Time) {
	took := time.Since(began)
	one := Timing{Failures: 1, Least: took, Greatest: took, Total: took}
	if success {
		one.Successes, one.Failures = 1, 0
	}
	t.add(one)
}

func (t *Timing) add(other Timing) {
	if other.Successes+other.Failures == 0 {
		return
	}
	if t.Successes+t.Failures == 0 || other.Least < t.Least {
		t.Least = other.Least
	}
	t.Successes += other.Successes
	t.Failures += other.Failures
	t.Greatest = max(t.Greatest, other.Greatest)
	t.Total += other.Total
}

// Stats is what a link has done, or many links have.
type Stats struct {
	BytesSent, BytesReceived       uint64
	BytesCopied                    uint64 // by the CPU, into and out of the memory of streams
	Retries, Recoveries, Failovers int
	Link, Unlink                   Timing
}

// Add adds the statistics of other links.
func (s *Stats) Add(other Stats) {
	s.BytesSent += other.BytesSent
	s.BytesReceived += other.BytesReceived
	s.BytesCopied += other.BytesCopied
	s.Retries += other.Retries
	s.Recoveries += other.Recoveries
	s.Failovers += other.Failovers
	s.Link.add(other.Link)
	s.Unlink.add(other.Unlink)
}

// Info describes a link as it is now.
type Info struct {
	Peer      int
	State     State
	Transport string
	Rails     []string
	Stats
}

// Info describes the link.
func (l *Link) Info() Info {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Info{l.peer, l.state, l.route.transport.String(), slices.Clone(l.route.rails[:l.route.width()]), l.currentStats()}
}

func (l *Link) currentStats() Stats {
	stats := l.stats
	progress := l.conn.Progress()
	stats.BytesSent, stats.BytesReceived = progress.Sent, progress.Received
	if l.stream != nil {
		stats.BytesCopied += l.stream.Copied()
	}
	return stats
}

// Infos describes every link that the set has had, by peer.
func (s *Set) Infos() (infos []Info) {
	for _, l := range s.all() {
		infos = append(infos, l.Info())
	}
	return infos
}

// registry holds the process's sets, and sums their statistics only when it is asked, so that links share no counter.
type registry struct {
	mu      sync.Mutex
	sets    map[*Set]bool
	retired Stats // of the sets that are closed
}

var process = registry{sets: make(map[*Set]bool)}

func (r *registry) add(s *Set) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sets[s] = true
}

func (r *registry) retire(s *Set) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sets[s] {
		delete(r.sets, s)
		s.addTo(&r.retired)
	}
}

func (s *Set) addTo(total *Stats) {
	for _, info := range s.Infos() {
		total.Add(info.Stats)
	}
}

// Total sums all the links that this process has had.
func Total() Stats {
	process.mu.Lock()
	defer process.mu.Unlock()
	total := process.retired
	for s := range process.sets {
		s.addTo(&total)
	}
	return total
}
