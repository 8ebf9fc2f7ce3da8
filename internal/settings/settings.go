package settings

import (
	"fmt"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/internal/algo/names"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Setting is one row of the table.
type Setting struct {
	Variable, Option string
	Default          string // read like any other value, unless it is empty
	Doc              string // Markdown, for docs/settings.md
	parse            func(v *Values, text string) error
}

// Check says what is wrong with a value, if anything is.
func (s *Setting) Check(text string) error { return s.parse(new(Values), text) }

// The settings.
var (
	Rank = &Setting{
		Variable: "TUTTI_RANK", Option: "WithRank",
		Doc:   "This process's rank, for `InitFromEnv`. If it is unset, the rank comes from the [launcher](launchers.md).",
		parse: func(v *Values, text string) error { return parseInt(&v.Rank, text, 0, topo.MaxRanks-1) },
	}
	Size = &Setting{
		Variable: "TUTTI_SIZE", Option: "WithSize",
		Doc:   "The number of ranks, for `InitFromEnv`.",
		parse: func(v *Values, text string) error { return parseInt(&v.Size, text, 1, topo.MaxRanks) },
	}
	Rendezvous = &Setting{
		Variable: "TUTTI_RENDEZVOUS", Option: "WithRendezvous",
		Doc: "The [rendezvous](launchers.md), where processes find each other: rank 0's `host:port`, `file:///directory` or " +
			"`etcd://host:port/prefix`.",
		parse: parseRendezvous,
	}
	Job = &Setting{
		Variable: "TUTTI_JOB", Option: "WithJob",
		Doc: "A name that is the same on all of a job's processes. It [keeps the job apart](launchers.md) from others at the " +
			"same rendezvous, and from its own earlier runs.",
		parse: func(v *Values, text string) error { v.Job = text; return nil },
	}
	Secret = &Setting{
		Variable: "TUTTI_SECRET", Option: "WithSecret",
		Doc: "The shared secret that authenticates the ranks of `InitFromEnv`, the members of an `elastic` group, and " +
			"`transfer` agents. Make it long and random. An ID carries a secret of its own.",
		parse: parseSecret,
	}
	SecretFile = &Setting{
		Variable: "TUTTI_SECRET_FILE", Option: "WithSecretFile",
		Doc:   "A file that holds the secret, for when `TUTTI_SECRET` is unset.",
		parse: parseSecretFile,
	}
	Insecure = &Setting{
		Variable: "TUTTI_INSECURE", Option: "WithInsecure", Default: "off",
		Doc:   "Allows a job to run without a secret. Anyone who can reach the job can then join it.",
		parse: func(v *Values, text string) error { return parseBool(&v.Insecure, text) },
	}
	TLS = &Setting{
		Variable: "TUTTI_TLS", Option: "WithTLS", Default: "off",
		Doc:   "[Encrypts](security.md) every TCP connection, and turns RDMA off. It must be the same in every process.",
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
		Doc:   "The transports that may carry data. A Go program must import [package rdma](rdma.md) to use `rdma`.",
		parse: parseTransports,
	}
	RDMADevices = &Setting{
		Variable: "TUTTI_RDMA_DEVICES", Option: "WithRDMADevices",
		Doc: "The RDMA devices that ranks may choose from, each as `mlx5_0` or with a port as `mlx5_0:1`. If it is unset, they " +
			"may choose from all.",
		parse: func(v *Values, text string) error { v.RDMADevices = splitList(text); return nil },
	}
	RDMAGID = &Setting{
		Variable: "TUTTI_RDMA_GID", Option: "WithRDMAGID",
		Doc: "The index of the GID to use on RoCE ports. It does not apply to InfiniBand ports. If it is unset, a routable " +
			"RoCE v2 GID is chosen, IPv4 first.",
		parse: func(v *Values, text string) error { return parseField(&v.RDMAGID, text, 255) },
	}
	RDMATrafficClass = &Setting{
		Variable: "TUTTI_RDMA_TRAFFIC_CLASS", Option: "WithRDMATrafficClass", Default: "0",
		Doc:   "The traffic class of RDMA packets, from 0 to 255. It is the whole byte, DSCP × 4 + ECN, so DSCP 26 with ECN 2 is 106.",
		parse: func(v *Values, text string) error { return parseField(&v.RDMATrafficClass, text, 255) },
	}
	RDMAServiceLevel = &Setting{
		Variable: "TUTTI_RDMA_SERVICE_LEVEL", Option: "WithRDMAServiceLevel", Default: "0",
		Doc:   "The service level of RDMA packets, from 0 to 15.",
		parse: func(v *Values, text string) error { return parseField(&v.RDMAServiceLevel, text, 15) },
	}
	RDMAPKeyIndex = &Setting{
		Variable: "TUTTI_RDMA_PKEY_INDEX", Option: "WithRDMAPKeyIndex", Default: "0",
		Doc: "The index of the partition key in the port's table, and not the key itself. The table is the directory `" +
			pkeyTable + "`, in which each file is named by an index and holds a key.",
		parse: parsePKeyIndex,
	}
	RDMATimeout = &Setting{
		Variable: "TUTTI_RDMA_TIMEOUT", Option: "WithRDMATimeout", Default: "20",
		Doc: "The exponent n of a queue pair's acknowledgement timeout, 4.096 µs × 2ⁿ. It is at most 31, and 0 means no " +
			"timeout. 20 is 4.3 s.",
		parse: parseRDMATimeout,
	}
	RDMARetries = &Setting{
		Variable: "TUTTI_RDMA_RETRIES", Option: "WithRDMARetries", Default: "7",
		Doc:   "How many times a queue pair resends an unacknowledged packet before it fails, from 0 to 7.",
		parse: func(v *Values, text string) error { return parseField(&v.RDMARetries, text, MaxRDMARetries) },
	}
	GPUDirect = &Setting{
		Variable: "TUTTI_GPUDIRECT", Option: "WithGPUDirect", Default: "auto",
		Doc: "Whether RDMA adapters read and write device memory directly. With `auto` they do if the adapter and the GPU " +
			"are joined by PCIe switches alone (PIX or PXB), with `on` at any distance, and with `off` never. " +
			"With `auto` or `on`, a test with data must pass first.",
		parse: func(v *Values, text string) error { return parseSwitch(&v.GPUDirect, text) },
	}
	IPC = &Setting{
		Variable: "TUTTI_CUDA_IPC", Option: "WithCUDAIPC", Default: "on",
		Doc: "Lets processes on one host map each other's [device memory](cuda.md) with CUDA IPC. If it is off, the data is " +
			"staged through host memory.",
		parse: func(v *Values, text string) error { return parseBool(&v.IPC, text) },
	}
	SeparateGPUs = &Setting{
		Variable: "TUTTI_SEPARATE_GPUS", Option: "WithSeparateGPUs", Default: "off",
		Doc: "For tests. Treats this rank as if it had a GPU of its own, so that ranks which share one take the " +
			"[paths for several GPUs](cuda.md#kernels-and-tests). That is slow between processes.",
		parse: func(v *Values, text string) error { return parseBool(&v.SeparateGPUs, text) },
	}
	SingleCopy = &Setting{
		Variable: "TUTTI_SINGLE_COPY", Option: "WithSingleCopy",
		Doc: "Lets processes on one host read large messages straight from each other's memory, with `process_vm_readv`, if " +
			"all of them allow it. If it is unset, it is on with an Intel processor, where the kernel permits it.",
		parse: func(v *Values, text string) error { return parseBool(&v.SingleCopy, text) },
	}
	Interfaces = &Setting{
		Variable: "TUTTI_IFACE", Option: "WithInterfaces",
		Doc: "The network interfaces to listen on, best first. If it is unset, all are used, or only loopback if the " +
			"rendezvous is on loopback.",
		parse: func(v *Values, text string) error { v.Interfaces = splitList(text); return nil },
	}
	Ports = &Setting{
		Variable: "TUTTI_PORT_RANGE", Option: "WithPortRange",
		Doc: "The range `first-last`, or the one number, from which this process takes its TCP port. If it is unset, the " +
			"kernel chooses.",
		parse: parsePorts,
	}
	Advertised = &Setting{
		Variable: "TUTTI_ADVERTISED_ADDRESS", Option: "WithAdvertisedAddress",
		Doc:   "The `ip` or `ip:port` that peers should dial in place of this host's own addresses, as behind NAT.",
		parse: parseAdvertised,
	}
	HostID = &Setting{
		Variable: "TUTTI_HOST_ID", Option: "WithHostID",
		Doc:   "Names this host in errors. Ranks with different host IDs never share memory.",
		parse: func(v *Values, text string) error { v.HostID = text; return nil },
	}
	Silence = &Setting{
		Variable: "TUTTI_SILENCE_LIMIT", Option: "WithSilenceLimit",
		Doc: "The heartbeat timeout: how long a rank may send no heartbeat before it counts as failed. If it is unset, it is " +
			"[10 minutes, or 10 s](membership.md#pauses-and-failures) in a job that can repair itself.",
		parse: parseSilence,
	}
	Strict = &Setting{
		Variable: "TUTTI_STRICT_MAJORITY", Option: "WithStrictMajority", Default: "off",
		Doc: "Makes `Agree` and `Repair` need more than half of the members that have not closed, dead ones included. If one " +
			"rank sets it, it holds for all.",
		parse: func(v *Values, text string) error { return parseBool(&v.Strict, text) },
	}
	Door = &Setting{
		Variable: "TUTTI_DOOR", Option: "WithDoor",
		Doc: "The door: the `host:port` at which a member of an `elastic` group listens for join requests. If it is unset, or " +
			"the port is 0, the kernel chooses the port.",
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
		Doc:   "Reduces in rank order and rounds once, whatever the size, transport or layout. It must be the same on every rank.",
		parse: func(v *Values, text string) error { return parseBool(&v.Reproducible, text) },
	}
	Algorithm = &Setting{
		Variable: "TUTTI_ALGORITHM", Option: "WithAlgorithm", Default: "auto",
		Doc: "Forces `" + strings.Join(names.All, "`, `") + "` on the collectives that have it, " +
			"where it suits the operation. The lowest rank that sets it decides.",
		parse: parseAlgorithm,
	}
	ChunkSize = &Setting{
		Variable: "TUTTI_CHUNK_SIZE", Option: "WithChunkSize", Default: "0",
		Doc: "The most bytes that a collective moves per round, or 0 to let the collective choose. The lowest rank that sets " +
			"it decides.",
		parse: func(v *Values, text string) (err error) { v.ChunkSize, err = parse.Size(text); return err },
	}
	Faults = &Setting{
		Variable: "TUTTI_FAULTS", Option: "WithFaults",
		Doc:   "Rules for [fault injection](faults.md), such as `tcp.reset rank=1 nth=100`.",
		parse: parseFaults,
	}
	Log = &Setting{
		Variable: "TUTTI_LOG", Option: "WithLogLevel", Default: "warn",
		Doc:   "`warn` logs through `slog.Default`; `info` and `debug` log more, to standard error; `error` and `off` log nothing.",
		parse: parseLog,
	}
)

// Table lists the settings in the order of their docs, which is also the order in which they are read.
// TLS must follow Transport, and SecretFile must follow Secret.
var Table = []*Setting{
	Rank, Size, Rendezvous, Job, Secret, SecretFile, Insecure,
	Transport, TLS, RDMADevices, RDMAGID, RDMATrafficClass, RDMAServiceLevel, RDMAPKeyIndex, RDMATimeout, RDMARetries,
	GPUDirect, IPC, SeparateGPUs, SingleCopy, Interfaces, Ports, Advertised,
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
