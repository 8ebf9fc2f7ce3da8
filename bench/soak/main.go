// Command soak runs an elastic job on three pretend hosts, on loopback, and mistreats it:
//
//	go run -C bench ./soak -duration 20m
//
// Storms alternate with calms. In a storm workers are killed, stopped and given faults that fail their
// communicator. In a calm the group is whole, and no call may fail. Faults that links recover from strike in both.
// It fails on a hang, a wrong value, an unexpected error, or growth in a worker that is never killed.
//
// The seed fixes every step's work and the order of the disruptions, though not where in a step they land.
package main

import (
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"runtime"
	"syscall"
	"time"
)

const (
	workers      = 7
	hosts        = 3
	survivors    = hosts // the first workers, one on each host, are never killed
	silenceLimit = 3 * time.Second
	hangLimit    = time.Minute
	stormLength  = 10 * time.Second
	calmLength   = 5 * time.Second
)

var (
	duration = flag.Duration("duration", time.Minute, "how long to go on, rounded up to the end of a calm")
	seed     = flag.Uint64("seed", 0, "chooses the work and the disruptions; 0 picks one")
	useTLS   = flag.Bool("tls", false, "encrypt every connection")
	survives = flag.Bool("survivor", false, "set by this command for the workers that it never kills")
	asWorker = flag.Bool("worker", false, "set by this command for its workers")
)

func main() {
	log.SetFlags(log.Ltime)
	flag.Parse()
	if *asWorker {
		work()
		return
	}
	runtime.LockOSThread() // the kernel kills the workers when the thread that started them ends
	if *seed == 0 {
		*seed = rand.Uint64N(1e9) + 1
	}
	fmt.Printf("%d workers on %d hosts, seed %d, TLS %t\n", workers, hosts, *seed, *useTLS)
	j := &job{reports: make(chan report), counts: make(map[string]int), began: time.Now()}
	err := j.soak(rand.New(rand.NewPCG(*seed, 0)))
	j.printSummary()
	if err == nil {
		err = j.checkLevel()
	}
	if err != nil {
		fmt.Printf("\nFAILED with seed %d: %v\n", *seed, err)
		os.Exit(1)
	}
	fmt.Println("\nNo hang, wrong value or unexpected error.")
}

func (j *job) soak(random *rand.Rand) error {
	if err := j.start(); err != nil {
		return err
	}
	for {
		if err := j.calm(); err != nil {
			return err
		}
		if time.Since(j.began) >= *duration {
			return j.finish()
		}
		for began := time.Now(); time.Since(began) < stormLength; {
			if err := j.disrupt(random); err != nil {
				return err
			}
		}
	}
}

// disrupt stops a worker, resets its shared memory or kills some. It often leaves too little time to recover before the
// next.
func (j *job) disrupt(random *rand.Rand) error {
	upTo := func(most time.Duration) time.Duration { return time.Duration(random.Int64N(int64(most))) }
	victim := random.IntN(workers)
	switch random.IntN(6) {
	case 0:
		j.counts["stops"]++
		j.signal(victim, syscall.SIGSTOP)
		defer j.signal(victim, syscall.SIGCONT)
		return j.listen(upTo(2 * silenceLimit)) // half of them end in eviction
	case 1:
		j.counts["shared-memory resets"]++
		j.workers[victim].order(orderReset)
	default:
		for _, i := range random.Perm(workers - survivors)[:1+random.IntN(2)] {
			j.counts["kills"]++
			if err := j.replace(survivors + i); err != nil {
				return err
			}
		}
	}
	return j.listen(upTo(2 * time.Second))
}

// calm waits for the group to be whole, demands that it stay so, and samples what the survivors hold.
func (j *job) calm() error {
	if err := j.heal(); err != nil {
		return err
	}
	j.samples = append(j.samples, sample{at: time.Since(j.began)})
	j.strict = true
	defer func() { j.strict = false }()
	if err := j.listen(calmLength); err != nil {
		return err
	}
	return j.heal()
}
