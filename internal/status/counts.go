package status

import (
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/recorder"
)

// Operations returns the counts of the operations of all the ranks that this process has had.
func Operations() recorder.Totals {
	process.Lock()
	totals, open := process.retired, slices.Clone(process.members)
	process.Unlock()
	for _, m := range open {
		m.Count(&totals)
	}
	return totals
}

// Occurrence is a kind of event that is rare enough to be counted under a lock.
type Occurrence struct{ What, Which string }

// The values of Occurrence.What.
const (
	Creation = "creation" // a communicator was made; Which is the call that made it
	Fallback = "fallback" // a GPU was wanted and could not be used; Which is the reason
)

// CountOccurrence counts an occurrence.
func CountOccurrence(what, which string) {
	process.Lock()
	defer process.Unlock()
	if process.events == nil {
		process.events = make(map[Occurrence]uint64)
	}
	process.events[Occurrence{what, which}]++
}

// Occurrences returns the count of each occurrence so far.
func Occurrences() map[Occurrence]uint64 {
	process.Lock()
	defer process.Unlock()
	return maps.Clone(process.events)
}

// A MetricsServer serves the process's metrics at or near an address, and returns the address that it got.
type MetricsServer func(address string) (string, error)

var (
	metricsServer MetricsServer // nil unless the program imports package metrics
	offered       sync.Map      // has a key for each address that OfferMetrics has seen
)

// RegisterMetricsServer makes a server available, in the way of a database/sql driver, so that a program which does not
// import package metrics does not link Prometheus. It must be called from an init function.
func RegisterMetricsServer(serve MetricsServer) { metricsServer = serve }

// OfferMetrics serves the metrics at an address, unless that is empty or was offered before. It only logs a failure,
// because a job should not fail for want of its metrics.
func OfferMetrics(address string, log *slog.Logger) {
	if _, again := offered.LoadOrStore(address, true); again || address == "" {
		return
	}
	if metricsServer == nil {
		log.Warn(`tutti: TUTTI_METRICS is set, but this program does not import _ "github.com/tutti-ccl/tutti/metrics"`)
		return
	}
	got, err := metricsServer(address)
	if err != nil {
		log.Warn("tutti: cannot serve metrics", "error", err)
		return
	}
	log.Info("tutti: serving metrics", "address", got)
}
