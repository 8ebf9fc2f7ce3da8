// Command census calls InitFromEnv, and prints its rank and the letter that each rank was given as its argument.
// A second argument, "starved", has it run out of file descriptors after a second, while it waits for the others.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti"
	_ "github.com/tutti-ccl/tutti/etcd"
)

func main() {
	if len(os.Args) > 2 {
		time.AfterFunc(time.Second, starve)
	}
	if err := report(os.Args[1][0]); err != nil {
		log.Fatal(err)
	}
}

func report(letter byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	c, err := tutti.InitFromEnv(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	all := make([]byte, c.Size())
	if err := c.Do(ctx, tutti.AllGather(all, []byte{letter})); err != nil {
		return err
	}
	fmt.Printf("rank %d of %s\n", c.Rank(), all)
	return nil
}

// starve lowers the limit on descriptors to the three that every process has.
func starve() {
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: 3}); err != nil {
		log.Fatal(err)
	}
}
