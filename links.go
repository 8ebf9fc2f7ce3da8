package tutti

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// Link describes one rank's end of a link to a rank on another host.
type Link struct {
	Peer      int
	State     string   // connecting, ready, recovering, unlinking, closed or failed
	Transport string   // rdma or tcp, once it has connected
	Rails     []string // the local RDMA ports in use, as device:port
	Stats     LinkStats
}

// LinkStats is what a link has done, or many links have.
type LinkStats struct {
	BytesSent, BytesReceived uint64 // with headers, and with what was sent again
	BytesCopied              uint64 // of those, what the CPU copied into or out of RDMA's own buffers
	Retries                  int    // attempts to connect that failed
	Recoveries               int    // connections that took the place of another
	Failovers                int    // recoveries on another path
	Link, Unlink             Timing // an unlink fails if it is forced, or the peer does not confirm it
}

// Timing counts the outcomes of something that takes time. The times are of all of them.
type Timing struct {
	Successes, Failures    int
	Least, Greatest, Total time.Duration
}

func linkStats(s link.Stats) LinkStats {
	return LinkStats{s.BytesSent, s.BytesReceived, s.BytesCopied, s.Retries, s.Recoveries, s.Failovers, Timing(s.Link), Timing(s.Unlink)}
}

// Links describes the links that this rank has needed so far, by peer. It is local, and outlasts Close.
func (c *Comm) Links() []Link {
	var links []Link
	for _, info := range c.runtime().Links() {
		links = append(links, Link{info.Peer, info.State.String(), info.Transport, info.Rails, linkStats(info.Stats)})
	}
	return links
}

// TotalLinkStats sums all the links that this process has had.
func TotalLinkStats() LinkStats { return linkStats(link.Total()) }
