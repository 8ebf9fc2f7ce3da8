// Command tutti starts jobs on one machine (run), measures collectives and transfers (bench), checks a machine (doctor),
// shows what a job is doing (status), and shows a job outliving its workers (demo).
//
// Each subcommand is in the files that begin with its name. The subcommands that need ranks start this same program
// again.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	_ "github.com/tutti-ccl/tutti/etcd"
	"github.com/tutti-ccl/tutti/internal/spawn"
	_ "github.com/tutti-ccl/tutti/metrics"
)

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "tutti",
		Short:         "Collective communication between processes",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.CompletionOptions.HiddenDefaultCmd = true
	addVersionFlag(root)
	root.AddCommand(demoCommand(), workerCommand(), runCommand(), benchCommand(), doctorCommand(), statusCommand(), &cobra.Command{
		Use: spawn.GuardCommand, Hidden: true, Run: func(*cobra.Command, []string) { spawn.Guard() },
	})
	return root
}

func main() {
	err := rootCommand().Execute()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, "tutti:", strings.TrimPrefix(err.Error(), "tutti: "))
	if failure, ok := errors.AsType[*spawn.Failure](err); ok {
		os.Exit(failure.Code)
	}
	os.Exit(1)
}
