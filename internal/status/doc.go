// Package status lets a job be seen from outside: what each rank is doing, whom the ranks are waiting for, and what they
// have done. It is behind "tutti status", the traces of the flight recorder, and the metrics.
//
// A client (client.go) connects to any one process of the job, whose ranks have registered as members (process.go).
// A member surveys its communicator by asking every rank for a report (survey.go, report.go), and then diagnoses which
// ranks are the stragglers (diagnose.go). The package also writes traces (trace.go) and keeps the counts of the whole
// process (counts.go).
//
// Each request is served on the goroutine of its connection. One lock guards the process's members and counts. The package
// learns of a rank only through the functions in its [Member], so it imports nothing of the runtime.
package status
