package tcpstore

import (
	"regexp"
	"strconv"
	"strings"
)

// generations lets a program initialise Gloo more than once. It holds each group's latest generation, by the prefix of its keys.
//
// Each rank of a Gloo group sets one key to its address, and then reads the keys of the others. After
// destroy_process_group, PyTorch uses the same keys again, so a rank that comes early would dial addresses that are gone.
// A rank that finds its own key taken therefore begins a new generation, which has keys of its own. Each client
// reads from the generation that it wrote to, so a rank that is still in the last one is not disturbed.
type generations map[string]int

// glooAddress matches a key such as "/default_pg/0//cpu//0/3", which is rank 3's for Gloo's first network interface.
// A group from split_group has a hash in place of the device type.
var glooAddress = regexp.MustCompile(`^(/default_pg/.*//(?:cpu|cuda|[0-9a-f]{40})//\d+/)\d+$`)

// rename replaces the keys of Gloo's addresses in a request with those of the client's generation.
func (g generations) rename(from *session, r request, values map[string][]byte) {
	for i, key := range r.keys {
		if !strings.HasPrefix(key, "/default_pg/") {
			continue
		}
		match := glooAddress.FindStringSubmatch(key)
		if match == nil {
			continue
		}
		group := match[1]
		if r.operation == opSet {
			if _, taken := values[inGeneration(key, g[group])]; taken {
				g[group]++
			}
			from.generations[group] = g[group]
		}
		generation, joined := from.generations[group]
		if !joined {
			generation = g[group]
		}
		r.keys[i] = inGeneration(key, generation)
	}
}

func inGeneration(key string, generation int) string {
	if generation == 0 {
		return key
	}
	return key + "#" + strconv.Itoa(generation)
}
