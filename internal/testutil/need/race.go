//go:build race

package need

// Race says whether the race detector is slowing everything down.
const Race = true
