// Command recovery is one rank of tutti's side in the benchmarks of membership.
//
//	recovery recover FILE   times as peers/ulfm.c does
//	recovery grow           times a Grow by one new process, from its Join to the slowest rank's first sum
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti"
)

var ctx = context.Background()

func main() {
	run := map[string]func() error{"recover": recoverFromKill, "grow": grow, "join": join}[append(os.Args, "")[1]]
	if run == nil {
		log.Fatal("want recover FILE, or grow")
	}
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func now() int64 {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &t) // cannot fail
	return t.Nano()
}

func sum(c *tutti.Comm) error {
	total := []int32{1}
	err := c.Do(ctx, tutti.AllReduce(total, total, tutti.Sum))
	if err == nil && int(total[0]) != c.Size() {
		log.Fatalf("the sum is %d on %d ranks", total[0], c.Size())
	}
	return err
}

// report prints the time from the latest start to the end of the slowest rank's first sum.
func report(c *tutti.Comm, start func() int64) error {
	defer c.Close()
	err := sum(c)
	times := []int64{now(), start()}
	if err = errors.Join(err, c.Do(ctx, tutti.AllReduce(times, times, tutti.Max))); err == nil && c.Rank() == 0 {
		fmt.Printf(`{"results":[{"bytes":4,"microseconds":%f,"wrong":0}]}`+"\n", float64(times[0]-times[1])/1e3)
	}
	return err
}

func recoverFromKill() error {
	file, err := os.OpenFile(append(os.Args, "")[2], os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	c, err := tutti.InitFromEnv(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	for call := 0; sum(c) == nil; call++ {
		if call == 1000 && c.Rank() == c.Size()-1 {
			return errors.Join(binary.Write(file, binary.NativeEndian, now()), syscall.Kill(os.Getpid(), syscall.SIGKILL))
		}
	}
	repaired, err := c.Repair(ctx)
	if err != nil {
		return err
	}
	return report(repaired, func() (killed int64) {
		if err := binary.Read(file, binary.NativeEndian, &killed); err != nil {
			log.Fatal(err)
		}
		return killed
	})
}

func grow() error {
	c, err := tutti.InitFromEnv(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	var id tutti.ID
	if c.Rank() == 0 {
		if id, err = c.GrowID(); err != nil {
			return err
		}
		text, _ := id.MarshalText() // cannot fail
		newcomer := exec.Command("/proc/self/exe", "join")
		newcomer.Stdin = strings.NewReader(fmt.Sprintln(c.Size(), string(text)))
		newcomer.Stderr = os.Stderr
		if err := newcomer.Start(); err != nil {
			return err
		}
		defer func() { _ = newcomer.Wait() }() // it prints its own errors
	}
	called := now()
	grown, err := c.Grow(ctx, id, c.Size()+1)
	if err != nil {
		return err
	}
	return report(grown, func() int64 { return called })
}

func join() error {
	var id tutti.ID
	var rank int
	var text []byte
	_, err := fmt.Scan(&rank, &text)
	if err = errors.Join(err, id.UnmarshalText(text)); err != nil {
		return err
	}
	called := now()
	c, err := tutti.Join(ctx, id, rank+1, rank)
	if err != nil {
		return err
	}
	return report(c, func() int64 { return called })
}
