// Package settings holds the one table behind every option, every TUTTI_ variable and their docs.
package settings

import (
	"fmt"
	"log/slog"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// Values are the settings in effect.
type Values struct {
	Rank, Size      int // -1 if not set
	Rendezvous      string
	Directory       *url.URL // what that names, unless it is host:port
	Job             string
	Secret          secret.Text
	Insecure, TLS   bool
	Metrics, Traces string
	RDMA            bool
	Rails           verbs.Choice
	Shm, TCP        bool
	Interfaces      []string
	Ports           socket.Range
	Advertised      netip.AddrPort // its port is 0 unless one was given
	HostID          string
	Silence         time.Duration // the silence limit
	SilenceIsSet    bool          // by the user; otherwise Silence is one of the defaults
	Repairable      bool          // the job can go on without a rank
	Transactional   bool          // no result is used until the ranks have agreed that nothing failed
	IDLifetime      time.Duration
	Reproducible    bool
	Algorithm       string
	ChunkSize       int
	Log             *slog.Logger
	Faults          *inject.Set // nil if there are none
	Strict          bool
	Door            string
	Join            []string
	Device          *gpu.Device // nil if there is none
	IPC             bool
	SingleCopy      bool

	texts []Given // what they were read from, for a child to inherit
}

// Setting is one row of the table.
type Setting struct {
	Variable, Option string
	Default          string // read like any other value, unless it is empty
	Doc              string
	parse            func(v *Values, text string) error
}

// Check says what is wrong with a value, if anything is.
func (s *Setting) Check(text string) error { return s.parse(new(Values), text) }

// The settings.
var (
	Rank = &Setting{
		Variable: "TUTTI_RANK", Option: "WithRank",
		Doc:   "This process's rank, for `InitFromEnv`. Unset takes the [launcher's](launchers.md).",
		parse: func(v *Values, text string) error { return parseInt(&v.Rank, text, 0, topo.MaxRanks-1) },
	}
	Size = &Setting{
		Variable: "TUTTI_SIZE", Option: "WithSize",
		Doc:   "The number of ranks, for `InitFromEnv`.",
		parse: func(v *Values, text string) error { return parseInt(&v.Size, text, 1, topo.MaxRanks) },
	}
	Rendezvous = &Setting{
		Variable: "TUTTI_RENDEZVOUS", Option: "WithRendezvous",
		Doc:   "[Where processes meet](launchers.md): rank 0's `host:port`, `file:///directory` or `etcd://host:port/prefix`.",
		parse: parseRendezvous,
	}
	Job = &Setting{
		Variable: "TUTTI_JOB", Option: "WithJob",
		Doc:   "Any name that is the same on all of a job's processes. It [tells the job from others](launchers.md) that meet in the same place, and from its own earlier runs.",
		parse: func(v *Values, text string) error { v.Job = text; return nil },
	}
	Secret = &Setting{
		Variable: "TUTTI_SECRET", Option: "WithSecret",
		Doc:   "What the ranks of `InitFromEnv`, the members of an `elastic` group, and `transfer` agents prove to each other. Make it long and random. An ID carries its own.",
		parse: parseSecret,
	}
	SecretFile = &Setting{
		Variable: "TUTTI_SECRET_FILE", Option: "WithSecretFile",
		Doc:   "A file that holds the secret, for when `TUTTI_SECRET` is unset.",
		parse: parseSecretFile,
	}
	Insecure = &Setting{
		Variable: "TUTTI_INSECURE", Option: "WithInsecure", Default: "off",
		Doc:   "Do without a secret. Whoever can reach the job can then join it.",
		parse: func(v *Values, text string) error { return parseBool(&v.Insecure, text) },
	}
	TLS = &Setting{
		Variable: "TUTTI_TLS", Option: "WithTLS", Default: "off",
		Doc:   "[Encrypt](security.md) every TCP connection, and use no RDMA. Must be the same everywhere.",
		parse: parseTLS,
	}
	Metrics = &Setting{
		Variable: "TUTTI_METRICS", Option: "WithMetrics",
		Doc:   "The port on loopback, or the `host:port`, from which processes serve [metrics](observing.md#metrics).",
		parse: parseMetrics,
	}
	Traces = &Setting{
		Variable: "TUTTI_TRACE_DIR", Option: "WithTraceDir",
		Doc:   "The directory in which a communicator that fails leaves a [trace](observing.md#traces).",
		parse: func(v *Values, text string) error { v.Traces = text; return nil },
	}
	Transport = &Setting{
		Variable: "TUTTI_TRANSPORT", Option: "WithTransports", Default: "shm,rdma,tcp",
		Doc:   "The transports allowed for data. `rdma` needs [its package](rdma.md).",
		parse: parseTransports,
	}
	RDMADevices = &Setting{
		Variable: "TUTTI_RDMA_DEVICES", Option: "WithRDMADevices",
		Doc:   "The RDMA devices to use, each as `mlx5_0` or with a port as `mlx5_0:1`. Unset means all.",
		parse: func(v *Values, text string) error { v.Rails.Devices = splitList(text); return nil },
	}
	RDMAGID = &Setting{
		Variable: "TUTTI_RDMA_GID", Option: "WithRDMAGID",
		Doc:   "The index of the GID to use on every RDMA port. Unset picks a routable RoCE v2 one, IPv4 first.",
		parse: func(v *Values, text string) error { return parseInt(&v.Rails.GID, text, 0, 255) },
	}
	IPC = &Setting{
		Variable: "TUTTI_CUDA_IPC", Option: "WithCUDAIPC", Default: "on",
		Doc:   "Processes on one host may map each other's [device memory](cuda.md). Off stages it through host memory.",
		parse: func(v *Values, text string) error { return parseBool(&v.IPC, text) },
	}
	SingleCopy = &Setting{
		Variable: "TUTTI_SINGLE_COPY", Option: "WithSingleCopy",
		Doc:   "Processes on one host read large messages from each other's memory, with `process_vm_readv`, if all allow it. Unset means on with an Intel processor, if the kernel permits.",
		parse: func(v *Values, text string) error { return parseBool(&v.SingleCopy, text) },
	}
	Interfaces = &Setting{
		Variable: "TUTTI_IFACE", Option: "WithInterfaces",
		Doc:   "The network interfaces to listen on, best first. Unset means all, or only loopback if the rendezvous is there.",
		parse: func(v *Values, text string) error { v.Interfaces = splitList(text); return nil },
	}
	Ports = &Setting{
		Variable: "TUTTI_PORT_RANGE", Option: "WithPortRange",
		Doc:   "`first-last`, or one number, for this process's TCP port. Unset leaves it to the kernel.",
		parse: parsePorts,
	}
	Advertised = &Setting{
		Variable: "TUTTI_ADVERTISED_ADDRESS", Option: "WithAdvertisedAddress",
		Doc:   "`ip` or `ip:port` that peers should dial in place of this host's own addresses, as behind NAT.",
		parse: parseAdvertised,
	}
	HostID = &Setting{
		Variable: "TUTTI_HOST_ID", Option: "WithHostID",
		Doc:   "Names this host in errors. Ranks with different host IDs never share memory.",
		parse: func(v *Values, text string) error { v.HostID = text; return nil },
	}
	Silence = &Setting{
		Variable: "TUTTI_SILENCE_LIMIT", Option: "WithSilenceLimit",
		Doc:   "How long a rank may send no heartbeat before it counts as failed. Unset means [10 minutes, or 10 s](membership.md#pauses-and-failures) in a job that can repair itself.",
		parse: parseSilence,
	}
	Strict = &Setting{
		Variable: "TUTTI_STRICT_MAJORITY", Option: "WithStrictMajority", Default: "off",
		Doc:   "`Agree` and `Repair` need more than half of the members that have not closed, dead ones included. One rank's setting binds all.",
		parse: func(v *Values, text string) error { return parseBool(&v.Strict, text) },
	}
	Door = &Setting{
		Variable: "TUTTI_DOOR", Option: "WithDoor",
		Doc:   "`host:port` at which a member of an `elastic` group takes newcomers. Unset, or port 0, leaves the port to the kernel.",
		parse: func(v *Values, text string) error { v.Door = text; return checkAddress(text, 0) },
	}
	Join = &Setting{
		Variable: "TUTTI_JOIN", Option: "WithJoin",
		Doc:   "The doors, as a list of `host:port`, through any of which a newcomer joins an `elastic` group.",
		parse: parseJoin,
	}
	IDLifetime = &Setting{
		Variable: "TUTTI_ID_LIFETIME", Option: "WithIDLifetime", Default: "30m",
		Doc:   "How long an ID waits for its first rank before it expires.",
		parse: func(v *Values, text string) error { return parseDuration(&v.IDLifetime, text, time.Millisecond) },
	}
	Reproducible = &Setting{
		Variable: "TUTTI_REPRODUCIBLE", Option: "WithReproducible", Default: "off",
		Doc:   "Reduce in rank order and round once, whatever the size, transport or layout. Must be the same on every rank.",
		parse: func(v *Values, text string) error { return parseBool(&v.Reproducible, text) },
	}
	Algorithm = &Setting{
		Variable: "TUTTI_ALGORITHM", Option: "WithAlgorithm", Default: "auto",
		Doc:   "Forces `" + strings.Join(algo.Names, "`, `") + "` on the collectives that have it, where it suits the call. The lowest rank that sets it decides.",
		parse: parseAlgorithm,
	}
	ChunkSize = &Setting{
		Variable: "TUTTI_CHUNK_SIZE", Option: "WithChunkSize", Default: "0",
		Doc:   "The most bytes that a collective moves per round, or 0 for its own choice. The lowest rank that sets it decides.",
		parse: func(v *Values, text string) (err error) { v.ChunkSize, err = parse.Size(text); return err },
	}
	Faults = &Setting{
		Variable: "TUTTI_FAULTS", Option: "WithFaults",
		Doc:   "Faults to [rehearse](faults.md), such as `tcp.reset rank=1 nth=100`.",
		parse: parseFaults,
	}
	Log = &Setting{
		Variable: "TUTTI_LOG", Option: "WithLogLevel", Default: "warn",
		Doc:   "`warn` logs through `slog.Default`; `info` and `debug` log more, to standard error; `error` and `off` log nothing.",
		parse: parseLog,
	}
)

// Table lists the settings in the order of their docs, which is also that of their reading.
var Table = []*Setting{
	Rank, Size, Rendezvous, Job, Secret, SecretFile, Insecure, Transport, TLS, RDMADevices, RDMAGID, IPC, SingleCopy, Interfaces, Ports, Advertised,
	HostID, Silence, Strict, Door, Join, IDLifetime, Reproducible, Algorithm, ChunkSize, Faults, Log, Metrics, Traces,
}

// Markdown returns the table as the docs show it.
func Markdown() string {
	var b strings.Builder
	b.WriteString("| Variable | Option | Default | Meaning |\n| --- | --- | --- | --- |\n")
	for _, s := range Table {
		initial := ""
		if s.Default != "" {
			initial = "`" + s.Default + "`"
		}
		fmt.Fprintf(&b, "| `%s` | `%s` | %s | %s |\n", s.Variable, s.Option, initial, s.Doc)
	}
	return b.String()
}
