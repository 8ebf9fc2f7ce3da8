package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/wire"
)

type statusFlags struct {
	watch, json bool
	trace       string
}

func statusCommand() *cobra.Command {
	var flags statusFlags
	cmd := &cobra.Command{
		Use:   "status [HOST:PORT | PID]",
		Short: "Show what each rank of a job is doing, and whom they wait for",
		Long: `Show what each rank of a job is doing, and whom they wait for. Any one member answers for all.

HOST:PORT is a rank's port or an elastic member's door, and needs the job's
TUTTI_SECRET or TUTTI_SECRET_FILE. On a host of the job, and as its user, give
a rank's process ID instead, or nothing for all ranks there.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			member := ""
			if len(args) > 0 {
				member = args[0]
			}
			for first := true; ; first = false {
				err := flags.show(cmd.Context(), member)
				if !flags.watch || first && err != nil {
					return err
				}
				if err != nil {
					fmt.Fprintln(os.Stderr, "tutti:", err)
				}
				time.Sleep(time.Second)
			}
		},
	}
	cmd.Flags().BoolVar(&flags.watch, "watch", false, "ask again every second")
	cmd.Flags().BoolVar(&flags.json, "json", false, "print JSON, a line each time")
	cmd.Flags().StringVar(&flags.trace, "trace", "", "also write each rank's last operations to this `file`, for Perfetto")
	return cmd
}

// askMember gets surveys from the member that the command's argument names: a process ID, an address, or nothing for this
// host.
func askMember(ctx context.Context, member string, history bool) ([]status.Communicator, error) {
	if process, err := strconv.Atoi(member); member == "" || err == nil && process > 0 {
		return status.AskLocally(ctx, process, history)
	}
	values, err := settings.Load(nil)
	if err == nil {
		err = values.EnsureSecret()
	}
	if err != nil {
		return nil, err
	}
	found, err := status.Ask(ctx, member, values.Key(), history)
	if errors.As(err, new(wire.IncompatibleError)) && !values.TLS { // the user need not know that the job encrypts
		values.TLS = true
		return status.Ask(ctx, member, values.Key(), history)
	}
	return found, err
}

func (f statusFlags) show(ctx context.Context, member string) error {
	found, err := askMember(ctx, member, f.trace != "")
	if err != nil {
		return fmt.Errorf("ask %s: %w", cmp.Or(member, "this host"), err)
	}
	if f.trace != "" {
		file, err := os.Create(f.trace)
		if err != nil {
			return err
		}
		if err := errors.Join(status.WriteTrace(file, found), file.Close()); err != nil {
			return err
		}
	}
	for _, c := range found {
		for i := range c.Ranks {
			r := &c.Ranks[i]
			r.History = nil
			// JSON shows an empty list as [], and a nil one as null.
			r.Pending = append([]status.Pending{}, r.Pending...)
			r.Links = append([]status.Link{}, r.Links...)
		}
	}
	if f.json {
		return json.NewEncoder(os.Stdout).Encode(map[string]any{"communicators": append([]status.Communicator{}, found...)})
	}
	if _, err := unix.IoctlGetTermios(1, unix.TCGETS); f.watch && err == nil {
		fmt.Print("\x1b[H\x1b[2J") // clears the terminal
	}
	if len(found) == 0 {
		fmt.Println("That process is in no communicator at the moment.")
	}
	for _, c := range found {
		printCommunicator(os.Stdout, &c)
	}
	return nil
}

func printCommunicator(w io.Writer, c *status.Communicator) {
	var text strings.Builder
	fmt.Fprintf(&text, "Communicator %s, of size %d. %s\n", c.ID, len(c.Ranks), verdict(c))
	for _, s := range c.Suspects() {
		fmt.Fprintf(&text, "SUSPECTED: rank %d on %s has been silent for %.1f s, and fails after %.0f s.\n",
			s.Rank, c.Ranks[s.Rank].Host, s.Seconds, s.Limit)
	}
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = io.WriteString(table, "RANK\tHOST\tADDRESS\tPID\tSTATE\tLINKS\tOPERATION\n")
	for _, r := range c.Ranks {
		process := "-"
		if r.Process != 0 {
			process = strconv.Itoa(r.Process)
		}
		_, _ = fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\t%s\n", r.Rank, r.Host, r.Address, process, r.State, linksOf(&r), activityOf(&r))
	}
	_ = table.Flush()
	_, _ = fmt.Fprintln(w, text.String())
}

// verdict says in a sentence or two whom the ranks are waiting for.
func verdict(c *status.Communicator) string {
	s := c.Stall
	if s == nil {
		return "No rank is being waited for."
	}
	var names []string
	for _, rank := range s.Ranks[:min(len(s.Ranks), 8)] {
		if uint(rank) < uint(len(c.Ranks)) {
			r := &c.Ranks[rank]
			state := r.State
			if r.Elsewhere != nil {
				state = "in communicator " + r.Elsewhere.Communicator
			}
			names = append(names, fmt.Sprintf("rank %d on %s (%s)", rank, r.Host, state))
		}
	}
	if more := len(s.Ranks) - len(names); more > 0 {
		names = append(names, fmt.Sprint(more, " more"))
	}
	text := fmt.Sprintf("STALLED for %.1f s: %d waiting for %s.", s.Seconds, s.Waiting, strings.Join(names, ", "))
	if s.Cycle {
		text += " They wait for each other."
	}
	return text
}

// linksOf counts a rank's links by transport and state.
func linksOf(r *status.Rank) string {
	counts := make(map[string]int)
	for _, l := range r.Links {
		counts[strings.TrimSpace(l.Transport+" "+l.State)]++
	}
	var kinds []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		kinds = append(kinds, fmt.Sprint(counts[kind], " ", kind))
	}
	return cmp.Or(strings.Join(kinds, ", "), "-")
}

// activityOf says what a rank is doing.
func activityOf(r *status.Rank) string {
	var parts []string
	if len(r.Pending) > 0 {
		p := r.Pending[0]
		with := ""
		if p.Peer != nil {
			with = fmt.Sprint(" with rank ", *p.Peer)
		}
		parts = append(parts, fmt.Sprintf("%s%s, for %.1f s", p.Operation, with, p.Seconds))
		if len(r.Pending) > 1 {
			parts = append(parts, fmt.Sprint("and ", len(r.Pending)-1, " more"))
		}
	} else if e := r.Elsewhere; e != nil {
		parts = append(parts, fmt.Sprintf("in communicator %s: %s, for %.1f s", e.Communicator, e.Operation, e.Seconds))
	} else if r.State == status.Idle {
		parts = append(parts, fmt.Sprintf("none since collective #%d", r.Collectives))
	}
	if r.Detail != "" {
		parts = append(parts, r.Detail)
	}
	return strings.Join(parts, "; ")
}
