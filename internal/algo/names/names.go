// Package names lists the algorithms that TUTTI_ALGORITHM can force.
// It imports nothing, so that settings can check a name without importing the planner.
package names

// All lists the algorithms' names.
var All = []string{"direct", "tree", "slices", "grid", "chain"}
