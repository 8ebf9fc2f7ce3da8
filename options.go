package tutti

import (
	"fmt"
	"log/slog"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// Option gives a setting, in place of its TUTTI_ variable or of the value that a
// communicator inherits from its parent. A bad value is reported, as
// [ErrInvalidArgument], by the call that takes it.
type Option settings.Option

func option(s *settings.Setting, text string) Option { return Option(settings.Give(s, text)) }

// Format names the setting and leaves out its value, which may be a secret.
func (o Option) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprintf(f, "%s(…)", settings.Option(o).Name())
}

// createOptions returns the same options as the runtime takes them.
func createOptions(opts []Option) (options communicator.CreateOptions) {
	for _, o := range opts {
		options.Settings = append(options.Settings, settings.Option(o))
	}
	return options
}

// WithAbort has [Comm.Shrink] fail the parent, in place of waiting for its pending operations.
func WithAbort() Option { return Option(settings.Abort) }

// WithRank gives [InitFromEnv] this process's rank (TUTTI_RANK).
func WithRank(rank int) Option { return option(settings.Rank, strconv.Itoa(rank)) }

// WithSize gives [InitFromEnv] the number of ranks (TUTTI_SIZE).
func WithSize(size int) Option { return option(settings.Size, strconv.Itoa(size)) }

// WithRendezvous says where processes meet: rank 0's host:port, file:///directory or etcd://host:port/prefix (TUTTI_RENDEZVOUS).
func WithRendezvous(address string) Option { return option(settings.Rendezvous, address) }

// WithJob names the job, which tells it from others that meet in the same place, and from its own earlier runs (TUTTI_JOB).
func WithJob(name string) Option { return option(settings.Job, name) }

// WithSecret gives [InitFromEnv] the job's secret (TUTTI_SECRET).
func WithSecret(secret string) Option { return option(settings.Secret, secret) }

// WithSecretFile names a file that holds the secret, for when none is given (TUTTI_SECRET_FILE).
func WithSecretFile(path string) Option { return option(settings.SecretFile, path) }

// WithInsecure does without a secret, so that whoever can reach the job can join it (TUTTI_INSECURE).
func WithInsecure(on bool) Option { return option(settings.Insecure, strconv.FormatBool(on)) }

// WithTLS puts every TCP connection under TLS 1.3, keyed from the secret, and rules out RDMA. All must agree on it (TUTTI_TLS).
func WithTLS(on bool) Option { return option(settings.TLS, strconv.FormatBool(on)) }

// WithMetrics has package metrics, if it is imported, serve at a port on loopback or at a host:port (TUTTI_METRICS).
func WithMetrics(address string) Option { return option(settings.Metrics, address) }

// WithTraceDir has a communicator that fails leave its ranks' last operations in a directory (TUTTI_TRACE_DIR).
func WithTraceDir(path string) Option { return option(settings.Traces, path) }

// WithTransports allows only the named transports, such as "shm" and "tcp", to carry data (TUTTI_TRANSPORT).
func WithTransports(names ...string) Option {
	return option(settings.Transport, strings.Join(names, ","))
}

// WithRDMADevices names the RDMA devices that ranks may choose from, each as
// "mlx5_0" or with a port as "mlx5_0:1" (TUTTI_RDMA_DEVICES).
func WithRDMADevices(names ...string) Option {
	return option(settings.RDMADevices, strings.Join(names, ","))
}

// WithRDMAGID uses the GID at that index on RoCE ports. It does not apply to InfiniBand ports (TUTTI_RDMA_GID).
func WithRDMAGID(index int) Option { return option(settings.RDMAGID, strconv.Itoa(index)) }

// WithRDMATrafficClass sets the traffic class of RDMA packets, from 0 to 255.
// It is the whole byte: DSCP×4 + ECN (TUTTI_RDMA_TRAFFIC_CLASS).
func WithRDMATrafficClass(class int) Option {
	return option(settings.RDMATrafficClass, strconv.Itoa(class))
}

// WithRDMAServiceLevel sets the service level of RDMA packets, from 0 to 15 (TUTTI_RDMA_SERVICE_LEVEL).
func WithRDMAServiceLevel(level int) Option {
	return option(settings.RDMAServiceLevel, strconv.Itoa(level))
}

// WithRDMAPKeyIndex uses the partition key at that index in the port's table.
// It takes the index, and not the key itself (TUTTI_RDMA_PKEY_INDEX).
func WithRDMAPKeyIndex(index int) Option { return option(settings.RDMAPKeyIndex, strconv.Itoa(index)) }

// WithRDMATimeout sets a queue pair's acknowledgement timeout to 4.096 µs × 2^exponent. The
// exponent is at most 31, and 0 means no timeout. The default is 20, or 4.3 s (TUTTI_RDMA_TIMEOUT).
func WithRDMATimeout(exponent int) Option {
	return option(settings.RDMATimeout, strconv.Itoa(exponent))
}

// WithRDMARetries sets how many times a queue pair resends an unacknowledged
// packet before it fails, from 0 to 7. The default is 7 (TUTTI_RDMA_RETRIES).
func WithRDMARetries(count int) Option { return option(settings.RDMARetries, strconv.Itoa(count)) }

// WithGPUDirect says whether RDMA adapters read and write device memory directly, at any distance from
// the GPU. By default they do so only if the adapter and the GPU are joined by PCIe switches alone
// (PIX or PXB). In both cases a test with data must pass first (TUTTI_GPUDIRECT).
func WithGPUDirect(on bool) Option { return option(settings.GPUDirect, strconv.FormatBool(on)) }

// WithSingleCopy says whether processes on one host read large messages from each other's memory (TUTTI_SINGLE_COPY).
func WithSingleCopy(on bool) Option { return option(settings.SingleCopy, strconv.FormatBool(on)) }

// WithCUDAIPC says whether processes on one host may map each other's device memory, as they do by default (TUTTI_CUDA_IPC).
func WithCUDAIPC(on bool) Option { return option(settings.IPC, strconv.FormatBool(on)) }

// WithSeparateGPUs treats this rank as if it had a GPU of its own, which tests the paths for several GPUs on one (TUTTI_SEPARATE_GPUS).
func WithSeparateGPUs(on bool) Option { return option(settings.SeparateGPUs, strconv.FormatBool(on)) }

// WithInterfaces listens on the named network interfaces only, best first (TUTTI_IFACE).
func WithInterfaces(names ...string) Option {
	return option(settings.Interfaces, strings.Join(names, ","))
}

// WithPortRange keeps this process's TCP port from first to last (TUTTI_PORT_RANGE).
func WithPortRange(first, last int) Option {
	return option(settings.Ports, fmt.Sprintf("%d-%d", first, last))
}

// WithAdvertisedAddress has peers dial address in place of this host's own.
// Port 0 stands for the port that it listens on (TUTTI_ADVERTISED_ADDRESS).
func WithAdvertisedAddress(address netip.AddrPort) Option {
	return option(settings.Advertised, address.String())
}

// WithHostID names this host. Ranks with different names never share memory (TUTTI_HOST_ID).
func WithHostID(id string) Option { return option(settings.HostID, id) }

// WithSilenceLimit sets how long a peer may send no heartbeat before it has failed. The default is 10 minutes, or 10 s in an
// elastic group, for a transfer agent, and once any rank has called [Comm.Agree] or [Comm.Repair] (TUTTI_SILENCE_LIMIT).
func WithSilenceLimit(limit time.Duration) Option { return option(settings.Silence, limit.String()) }

// WithStrictMajority has [Comm.Agree] and [Comm.Repair] count the dead among the
// members of whom they need more than half, and break no tie (TUTTI_STRICT_MAJORITY).
func WithStrictMajority(on bool) Option { return option(settings.Strict, strconv.FormatBool(on)) }

// WithDoor gives package elastic the host:port at which this member takes newcomers (TUTTI_DOOR).
func WithDoor(address string) Option { return option(settings.Door, address) }

// WithJoin gives package elastic the doors through any of which to join a group (TUTTI_JOIN).
func WithJoin(doors ...string) Option { return option(settings.Join, strings.Join(doors, ",")) }

// WithIDLifetime sets how long an ID waits for its first rank, 30 minutes by default (TUTTI_ID_LIFETIME).
func WithIDLifetime(lifetime time.Duration) Option {
	return option(settings.IDLifetime, lifetime.String())
}

// WithReproducible makes results depend on the inputs and their ranks alone, at
// some cost in speed. All ranks must agree on it (TUTTI_REPRODUCIBLE).
func WithReproducible(on bool) Option { return option(settings.Reproducible, strconv.FormatBool(on)) }

// WithAlgorithm forces an algorithm on the collectives that have it, where it suits
// the call: "direct", "tree", "slices", "grid" or "chain" (TUTTI_ALGORITHM).
func WithAlgorithm(name string) Option { return option(settings.Algorithm, name) }

// WithChunkSize bounds the bytes that a collective moves per round (TUTTI_CHUNK_SIZE).
func WithChunkSize(bytes int) Option { return option(settings.ChunkSize, strconv.Itoa(bytes)) }

// WithFaults has the communicator obey whatever rules are armed in a set, or none if that is nil (TUTTI_FAULTS).
func WithFaults(set *fault.Set) Option { return Option(settings.GiveFaults((*rule.Set)(set))) }

// WithLogLevel sets how much is logged. Warnings go to [slog.Default], unless a
// lower level sends everything to standard error (TUTTI_LOG).
func WithLogLevel(level slog.Level) Option { return option(settings.Log, level.String()) }
