package verbs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"
	"unsafe"
)

// resolveTime is how long the kernel waits for a neighbour's address when a RoCE queue pair moves to RTR.
const resolveTime = time.Second

// connect takes the queue pair through the states RTR and RTS. On RoCE that may block for resolveTime, and then fail with ETIMEDOUT.
func (r *rail) connect(theirs endpoint) error {
	r.theirs = theirs
	c := r.config
	reads := uint8(min(r.own.Reads, theirs.Reads))
	path := cAttr{
		state: stateReceiving, mtu: uint32(min(r.own.MTU, theirs.MTU)), peer: uint32(theirs.Pair), recvPSN: uint32(theirs.PSN),
		notReadyWait: 12, peerReads: reads, pathPort: r.number, lid: theirs.port.LID, serviceLevel: c.ServiceLevel,
	}
	otherSubnet := [8]byte(r.own.port.GID[:]) != [8]byte(theirs.port.GID[:])
	if r.Ethernet || otherSubnet || r.own.NeedsGRH || theirs.NeedsGRH {
		path.global = 1
		path.gid = theirs.port.GID
		path.gidIndex = uint8(r.GIDIndex)
		path.hopLimit = 255
		path.trafficClass = c.TrafficClass
	}
	err := r.modify(maskReceiving, path)
	if err == nil {
		// With 7 for notReadyTry, the queue pair waits for ever for a peer that has no receive request posted.
		err = r.modify(maskSending, cAttr{
			state: stateSending, sendPSN: uint32(r.own.PSN), timeout: c.Timeout, retries: c.Retries, notReadyTry: 7, reads: reads,
		})
	}
	return r.named(err)
}

func (r *rail) modify(mask uintptr, attr cAttr) error {
	return r.device.do("ibv_modify_qp", addressOf(r.qp), uintptr(unsafe.Pointer(&attr)), mask)
}

// connectAll connects rails all at once, and returns an error for each that fails. It closes those, if need be after it has
// returned, since the kernel's wait cannot be cut short. It retries for half of ctx's time, to leave the rest to other rails.
// If it is urgent it does not retry, and once one RoCE rail has connected it gives the others only a moment.
func connectAll(ctx context.Context, rails []*rail, theirs []endpoint, urgent bool) []error {
	type result struct {
		index int
		err   error
	}
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	deadline, _ := ctx.Deadline()
	lastTry := time.Now().Add(time.Until(deadline)/2 - resolveTime)
	errs, results, pending := make([]error, len(rails)), make(chan result), 0
	for i, r := range rails {
		if r == nil {
			continue
		}
		pending++
		errs[i] = fmt.Errorf("from %v to %v: the peer's address was not resolved in time", r.own, theirs[i])
		go func() {
			err := r.connect(theirs[i])
			for errors.Is(err, syscall.ETIMEDOUT) && !urgent && time.Now().Before(lastTry) && ctx.Err() == nil {
				time.Sleep(resolveTime / 100) // in case the kernel has answered from its cache
				err = r.connect(theirs[i])
			}
			if err != nil {
				r.close()
			}
			select {
			case results <- result{i, err}:
			case <-ctx.Done():
				r.close()
			}
		}()
	}
	for ; pending > 0; pending-- {
		select {
		case got := <-results:
			errs[got.index] = got.err
			if urgent && got.err == nil && rails[got.index].Ethernet { // InfiniBand has no neighbours to resolve
				time.AfterFunc(resolveTime/5, giveUp)
			}
		case <-ctx.Done():
			return errs
		}
	}
	return errs
}

// awaitCompletion waits until each rail has completed all that it has posted, and returns an error for each that has not.
func awaitCompletion(rails []*rail, hear func(notice uint32, length int) error, limit time.Duration) []error {
	errs := make([]error, len(rails))
	var waited time.Duration // a sum of sleeps, which leaves out this process's own pauses
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		waiting := false
		for i, r := range rails {
			if r == nil || errs[i] != nil || r.completed == r.posted {
				continue
			}
			errs[i] = r.reap(hear)
			if errs[i] == nil && r.completed < r.posted {
				waiting = true
				if waited > limit {
					errs[i] = r.named(errors.New("a test was never acknowledged"))
				}
			}
		}
		if !waiting {
			return errs
		}
		time.Sleep(pause)
		waited += pause
	}
}
