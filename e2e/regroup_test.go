package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/tutti-ccl/tutti"
)

// This file has the orders that change a group: first the rank's side, and then the test's.

var namedOptions = map[string]tutti.Option{
	"abort": tutti.WithAbort(), "reproducible": tutti.WithReproducible(true), "not reproducible": tutti.WithReproducible(false),
	"tcp": tutti.WithTransports("tcp"), "shm": tutti.WithTransports("shm"), "grid": tutti.WithAlgorithm("grid"), "tiny chunks": tutti.WithChunkSize(64),
}

func (o order) options() (opts []tutti.Option) {
	for _, name := range o.Settings {
		opts = append(opts, namedOptions[name])
	}
	return opts
}

func (p *rankProgram) regroup(ctx context.Context, o order, r *report) (err error) {
	var child *tutti.Comm
	switch o.Do {
	case "make a grow ID":
		r.ID, err = p.comm.GrowID()
	case "grow":
		child, err = p.comm.Grow(ctx, o.ID, o.Size, o.options()...)
	case "join":
		child, err = tutti.Join(ctx, o.ID, o.Size, o.Rank, o.options()...)
	case "shrink":
		child, err = p.comm.Shrink(ctx, o.Exclude, o.options()...)
	case "split":
		child, err = p.comm.Split(ctx, o.Color, o.Key)
		r.Yes = child != nil
	case "repair":
		child, err = p.comm.Repair(ctx, o.options()...)
	case "agree":
		r.Yes, err = p.comm.Agree(ctx, o.Yes)
	case "agree and exit":
		_, err = p.comm.Agree(ctx, true)
		p.report(report{}, err)
		os.Exit(0)
	case "agree until no":
		for yes := true; yes && err == nil; r.Bytes++ {
			yes, err = p.comm.Agree(ctx, true)
		}
	case "start a barrier":
		p.pending = p.comm.Start(context.Background(), tutti.Barrier())
	case "wait":
		err = p.pending.Wait(ctx)
	case "count links":
		r.Links = tutti.TotalLinkStats()
	case "close":
		err = p.comm.Close()
	case "abort":
		p.comm.Abort()
	default:
		err = fmt.Errorf("unknown order %q", o.Do)
	}
	if child != nil {
		p.comm, p.parent = child, p.comm
	}
	return err
}

// verify checks each rank's number, and runs every collective and a ring of messages.
func (j job) verify() job {
	j[0].t.Helper()
	for rank, r := range j.do(order{Do: "exercise", Count: 1001}) {
		if r.Rank != rank || r.Size != len(j) {
			j[0].t.Fatalf("rank %d of %d is rank %d of %d", rank, len(j), r.Rank, r.Size)
		}
	}
	return j
}

func (j job) growID(maker int) tutti.ID {
	return j[maker : maker+1].do(order{Do: "make a grow ID"})[0].ID
}

// startGrowing has the members that given picks pass the ID, and the rest the zero ID.
func (j job) startGrowing(id tutti.ID, newcomers job, given func(rank int) bool) job {
	all := slices.Concat(j, newcomers)
	for rank, p := range all {
		switch {
		case rank >= len(j):
			p.tell(order{Do: "join", ID: id, Size: len(all), Rank: rank})
		case given(rank):
			p.tell(order{Do: "grow", ID: id, Size: len(all)})
		default:
			p.tell(order{Do: "grow", Size: len(all)})
		}
	}
	return all
}

func even(rank int) bool { return rank%2 == 0 }

func (j job) grow(newcomers ...*process) job {
	j[0].t.Helper()
	all := j.startGrowing(j.growID(len(j)/2), newcomers, even)
	all.succeed()
	return all.verify()
}

func (j job) only(keep func(rank int) bool) (kept job, ranks []int) {
	for rank, p := range j {
		if keep(rank) {
			kept, ranks = append(kept, p), append(ranks, rank)
		}
	}
	return kept, ranks
}

// leaveOut has all but some ranks make a call, and checks that they close up in order.
func (j job) leaveOut(o order, gone ...int) job {
	j[0].t.Helper()
	rest, previous := j.only(func(rank int) bool { return !slices.Contains(gone, rank) })
	for _, r := range rest.do(o) {
		if !slices.Equal(r.Previous, previous) {
			j[0].t.Fatalf("%s kept the ranks %v, want %v", o.Do, r.Previous, previous)
		}
	}
	return rest.verify()
}

func (j job) shrink(exclude ...int) job {
	j[0].t.Helper()
	return j.leaveOut(order{Do: "shrink", Exclude: exclude}, exclude...)
}

func (j job) repair(gone ...int) job {
	j[0].t.Helper()
	return j.leaveOut(order{Do: "repair"}, gone...)
}

// fail checks that every rank's next report is an error with all the words.
func (j job) fail(words ...string) (reports []report) {
	j[0].t.Helper()
	for _, p := range j {
		r := p.hear()
		reports = append(reports, r)
		if r.Err == "" || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(r.Err, w) }) {
			p.t.Fatalf("got %q, want an error with %q", r.Err, words)
		}
	}
	return reports
}

func (j job) refuse(o order, words ...string) []report {
	j[0].t.Helper()
	j.tell(o)
	return j.fail(words...)
}

// stayBusy checks that no rank reports for a while.
func (j job) stayBusy(while time.Duration) {
	j[0].t.Helper()
	time.Sleep(while)
	for _, p := range j {
		if len(p.reports) > 0 {
			p.t.Fatalf("a rank did not wait: %+v", p.hear())
		}
	}
}
