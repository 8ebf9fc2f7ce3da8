// Command bench times tutti beside Open MPI, MPICH and Gloo, which it installs
// from conda-forge. Run it from a checkout, on an idle machine:
//
//	go run -C bench .
//
// Contenders take turns within each repeat, so that a machine whose speed drifts
// treats them alike, and each is reported by its median.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// work is one table of the report.
type work struct {
	Collective string
	Transport  string
	Ranks      int
}

func (w work) String() string { return fmt.Sprintf("%s:%s:%d", w.Collective, w.Transport, w.Ranks) }

var (
	workList = flag.String("work", "shareable:shm:2,allreduce:shm:2,allreduce:shm:8,allreduce:tcp:2,recover:shm:4,grow:shm:4,transfer",
		"list of COLLECTIVE:TRANSPORT:RANKS; collectives are allreduce, broadcast, reduce, allgather, reducescatter, alltoall and sendrecv, "+
			"and recover and grow time changes of membership, which recover:hosts:4 does between two network namespaces; "+
			"shareable is allreduce with tutti on shareable memory, and rewritten is that with inputs rewritten before each call; "+
			"c is allreduce from Go and from C; torch, ddp and redo go through PyTorch; launch times the start of a job. "+
			"These stand alone: all (every collective, on both transports), transfer, memory (against a copy), "+
			"bare (against a C program with no checks), shaped, delayed and quantized (on slow links), "+
			"and limits (those five and launch:shm:64)")
	sizeList  = flag.String("sizes", "8,1024,32768,1048576,16777216,134217728", "sizes in bytes")
	repeats   = flag.Int("repeats", 9, "turns for each contender")
	duration  = flag.Duration("duration", 100*time.Millisecond, "about how long to time each size in a turn")
	turnLimit = flag.Duration("limit", 2*time.Minute, "how long a turn may take")
	only      = flag.String("peers", "", "time only the peers whose name has this text")
	asJSON    = flag.Bool("json", false, "print a line of JSON for each work, with every repeat's time")
	saved     = flag.String("from", "", "run nothing, and report what -json printed to this file")
	chartDir  = flag.String("charts", "", "draw SVG charts into this directory")
	cache     = flag.String("cache", defaultCache(), "where the peers are installed")
	ownPython = flag.String("python", "", "the absolute path of a Python with PyTorch and pip, to use in place of conda-forge's PyTorch")
	release   = flag.String("release", "", "the absolute path of an earlier release's tutti command, to time it too in the work bare")
	isolated  = flag.Bool("isolated", false, "set by this command when it starts itself in a network namespace")
)

func defaultCache() string {
	dir, _ := os.UserCacheDir()
	return filepath.Join(dir, "tutti-bench")
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := run(); err != nil {
		log.Fatalln("bench:", err)
	}
}

func run() error {
	if *saved != "" {
		tables, err := load(*saved)
		for _, t := range tables {
			err = errors.Join(err, report(t))
		}
		if err != nil {
			return err
		}
		return conclude(tables)
	}
	works, err := parseWork(*workList)
	if err != nil {
		return err
	}
	if *repeats < 1 {
		return errors.New("-repeats must be at least 1")
	}
	if !*isolated {
		if err := install(works); err != nil {
			return err
		}
		return isolate()
	}
	if err := makeNetwork(); err != nil {
		return err
	}
	var tables []*table
	for _, w := range works {
		t, err := race(w)
		if err == nil {
			err = report(t)
		}
		if err != nil {
			return err
		}
		tables = append(tables, t)
	}
	return conclude(tables)
}

// report prints a table as soon as it is ready, so that a long run that fails late loses little.
func report(t *table) error {
	if *asJSON {
		return json.NewEncoder(os.Stdout).Encode(t)
	}
	t.print()
	return nil
}

// conclude prints the summary of all tables, and draws the charts if they are wanted.
func conclude(tables []*table) error {
	if !*asJSON {
		printSummary(tables)
	}
	if *chartDir == "" {
		return nil
	}
	return drawCharts(*chartDir, tables)
}

var namedWorks = map[string][]work{
	"all": allWorks(), "transfer": transferWorks, "limits": {memoryWork, bareWork, shapedWork, delayedWork, quantizedWork, launchWork},
	"bare": {bareWork}, "quantized": {quantizedWork},
	"memory": {memoryWork}, "shaped": {shapedWork}, "delayed": {delayedWork}, "launch": {launchWork},
}

func parseWork(list string) (works []work, err error) {
	for item := range strings.SplitSeq(list, ",") {
		if named := namedWorks[strings.TrimSpace(item)]; named != nil {
			works = append(works, named...)
			continue
		}
		fields := append(strings.Split(strings.TrimSpace(item), ":"), "", "")
		ranks, _ := strconv.Atoi(fields[2])
		onTwoHosts := fields[0] == "recover" && fields[1] == twoHosts && ranks%2 == 0
		if ranks < 1 || fields[1] != "shm" && fields[1] != "tcp" && !onTwoHosts {
			return nil, fmt.Errorf("-work has %q: want something like allreduce:shm:2 or broadcast:tcp:4", item)
		}
		works = append(works, work{fields[0], fields[1], ranks})
	}
	return works, nil
}

// race gives every contender its turns at some work, and returns their times.
func race(w work) (*table, error) {
	t := &table{Work: w, Microseconds: make(map[string][][]float64)}
	var hosts cluster
	defer hosts.close()
	var err error
	switch {
	case w == shapedWork || w == delayedWork:
		err = hosts.build(clusterHosts, w == delayedWork)
	case w.Transport == twoHosts || w == quantizedWork:
		err = hosts.build(2, false)
	}
	if err != nil {
		return nil, fmt.Errorf("make the hosts of %v: %w", w, err)
	}
	for repeat := range *repeats {
		for _, c := range contenders(w, &hosts) {
			if !strings.HasPrefix(c.name, us) && !strings.Contains(c.name, *only) {
				continue
			}
			log.Printf("%v, turn %d of %d: %s", w, repeat+1, *repeats, c.name)
			results, err := c.runUndisturbed()
			if err == nil {
				err = t.add(c.name, results)
			}
			if err != nil {
				return nil, fmt.Errorf("%s on %v: %w", c.name, w, err)
			}
		}
	}
	return t, nil
}

func command(name string, args ...string) error {
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s %s: %w", name, strings.Join(args, " "), err)
	}
	return nil
}
