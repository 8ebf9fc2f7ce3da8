package main

import (
	"log"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// A hypervisor that runs other guests on our cores can slow any contender a hundredfold.
const (
	mostStolen = 0.03 // of the cores' time
	mostTries  = 3
)

// runUndisturbed takes a turn again if too much of it was stolen, whoever's turn it is and whatever its times were.
func (c contender) runUndisturbed() ([]result, error) {
	for try := 1; ; try++ {
		before, began := stolen(), time.Now()
		results, err := c.run()
		share := (stolen() - before).Seconds() / time.Since(began).Seconds() / float64(runtime.NumCPU())
		if err != nil || share <= mostStolen {
			return results, err
		}
		log.Printf("the hypervisor took %.0f%% of try %d of at most %d", 100*share, try, mostTries)
		if try == mostTries {
			return results, nil
		}
	}
}

func stolen() time.Duration {
	stat, _ := os.ReadFile("/proc/stat") // without it, nothing counts as stolen
	return stolenIn(string(stat))
}

func stolenIn(stat string) time.Duration {
	const column, tick = 8, 10 * time.Millisecond
	fields := strings.Fields(stat)
	if len(fields) <= column {
		return 0
	}
	ticks, _ := strconv.Atoi(fields[column])
	return time.Duration(ticks) * tick
}
