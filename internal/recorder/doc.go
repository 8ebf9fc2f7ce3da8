// Package recorder is a rank's flight recorder: it keeps the last operations, and counts and times all of them.
// Status reports, traces and metrics read it. It imports only operation.
//
// A [Recorder] has no lock. It belongs to the engine's progress thread, and others read it through Engine.Inspect.
// Entering an operation never allocates.
package recorder
