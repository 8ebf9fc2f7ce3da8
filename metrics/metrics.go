// Package metrics shows what a process's ranks and agents have done to Prometheus.
//
// Importing it lets TUTTI_METRICS serve them. A program with a registry of its own registers [Collector] there.
package metrics

import (
	"errors"
	"net"
	"net/http"
	"strconv"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/transport/link"
)

func init() { status.RegisterMetricsServer(serve) }

// descriptions lists every metric. It is complete once the package's variables are initialised.
var descriptions []*prometheus.Desc

func describe(name, help string, labels ...string) *prometheus.Desc {
	descriptions = append(descriptions, prometheus.NewDesc("tutti_"+name, help, labels, nil))
	return descriptions[len(descriptions)-1]
}

var (
	operations = describe("operations_total", "Operations that have ended.", "operation", "outcome")
	bytes      = describe("operation_bytes_total", "The larger buffer of each operation that succeeded.", "operation")
	latency    = describe("operation_duration_seconds",
		"Times of operations that succeeded. Small ones in rapid succession are sampled.", "operation")

	linkBytes   = describe("link_bytes_total", "Bytes on links between hosts, with headers and what was sent again.", "direction")
	linkChanges = describe("link_changes_total", "Links that were made or taken down.", "change", "outcome")
	linkTime    = describe("link_change_seconds_total", "Time that making and taking down links took.", "change")
	retries     = describe("link_retries_total", "Attempts to connect that failed.")
	recoveries  = describe("link_recoveries_total", "Connections that took the place of another.")
	failovers   = describe("link_failovers_total", "Recoveries on another path.")

	occurrences = map[string]*prometheus.Desc{
		status.Creation: describe("membership_changes_total", "Communicators made, by the call that made them.", "call"),
		status.Fallback: describe("gpu_fallbacks_total", "Times that a GPU was wanted and could not be used.", "reason"),
	}
)

// Collector returns the collector of this process's metrics.
func Collector() prometheus.Collector { return collector{} }

type collector struct{}

func (collector) Describe(into chan<- *prometheus.Desc) {
	for _, d := range descriptions {
		into <- d
	}
}

func (collector) Collect(into chan<- prometheus.Metric) {
	count := func(d *prometheus.Desc, value float64, labels ...string) {
		into <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, value, labels...)
	}
	for kind, c := range status.Operations() {
		if name := operation.Kind(kind).String(); c.Done+c.Failed > 0 {
			count(operations, float64(c.Done), name, "success")
			count(operations, float64(c.Failed), name, "failure")
			count(bytes, float64(c.Bytes), name)
			into <- histogram(&c, name)
		}
	}
	links := link.Total()
	count(linkBytes, float64(links.BytesSent), "sent")
	count(linkBytes, float64(links.BytesReceived), "received")
	for change, t := range map[string]link.Timing{"link": links.Link, "unlink": links.Unlink} {
		count(linkChanges, float64(t.Successes), change, "success")
		count(linkChanges, float64(t.Failures), change, "failure")
		count(linkTime, t.Total.Seconds(), change)
	}
	count(retries, float64(links.Retries))
	count(recoveries, float64(links.Recoveries))
	count(failovers, float64(links.Failovers))
	for o, times := range status.Occurrences() {
		count(occurrences[o.What], float64(times), o.Which)
	}
}

// histogram converts the recorder's buckets to Prometheus's, which are cumulative.
func histogram(c *recorder.Counts, operation string) prometheus.Metric {
	buckets := make(map[float64]uint64)
	var below uint64
	for bucket := range recorder.Buckets {
		below += c.Timed[bucket]
		buckets[recorder.Bound(bucket).Seconds()] = below
	}
	return prometheus.MustNewConstHistogram(latency, below+c.Timed[recorder.Buckets], c.Time.Seconds(), buckets, operation)
}

// serve starts an HTTP server on the first free port from the one given, since all ranks of a host have the same setting.
func serve(address string) (string, error) {
	const tries = 256
	host, number, _ := net.SplitHostPort(address) // checked as a setting
	first, _ := strconv.Atoi(number)
	listener, err := socket.Listen("tcp", address)
	for next := first + 1; errors.Is(err, syscall.EADDRINUSE) && next < min(first+tries, 1<<16); next++ {
		listener, err = socket.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(next)))
	}
	if err != nil {
		return "", err
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(Collector())
	paths := http.NewServeMux()
	paths.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	server := &http.Server{
		Handler: paths, MaxHeaderBytes: 16 << 10,
		ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute,
	}
	go func() { _ = server.Serve(listener) }() // for as long as the process lasts
	return listener.Addr().String(), nil
}
