package settings

import (
	"log/slog"
	"net/netip"
	"net/url"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// Values are the settings in effect. [Table] says what each means.
type Values struct {
	// The job.
	Rank, Size    int // -1 if not set
	Rendezvous    string
	Directory     *url.URL // what Rendezvous names, or nil if that is host:port
	Job           string
	Secret        secret.Text
	Insecure, TLS bool
	IDLifetime    time.Duration
	Door          string
	Join          []string

	// Transports.
	Transports   kind.Set // those that are allowed, less any that TLS rules out
	RDMADevices  []string // nil for all
	RDMAGID      int      // -1 if not set
	Interfaces   []string
	Ports        struct{ First, Last uint16 } // assignable to a socket.Range; zero if not set
	Advertised   netip.AddrPort               // its port is 0 unless one was given
	HostID       string
	SingleCopy   bool
	IPC          bool
	SeparateGPUs bool
	Device       any // a *gpu.Device that is not nil, or nil
	RDMASystem   any // a *verbs.System, or nil for this machine's

	// The RDMA fabric.
	RDMATrafficClass int // the whole byte: DSCP×4 + ECN
	RDMAServiceLevel int
	RDMAPKeyIndex    int // an index in the port's table of partition keys
	RDMATimeout      int // n, for an acknowledgement timeout of 4.096 µs × 2^n; 0 for none
	RDMARetries      int
	GPUDirect        Switch

	// Failures.
	Silence       time.Duration // the silence limit
	SilenceIsSet  bool          // by the user; otherwise Silence is one of the defaults
	Repairable    bool          // the job can go on without a rank
	Transactional bool          // no result is used until the ranks have agreed that nothing failed
	Strict        bool
	Faults        *rule.Set // nil if there are none

	// Plans.
	Reproducible bool
	Algorithm    string // empty for the cost model's choice
	ChunkSize    int

	// Observing.
	Log             *slog.Logger
	Metrics, Traces string

	texts []Given // what the values were read from, in the order of Table, for a child to inherit
}
