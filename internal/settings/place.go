package settings

import (
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/launcher"
)

// Place returns this process's place in its job. Rank and Size are -1 where nothing gives them.
func (v *Values) Place() (launcher.Place, error) {
	place := launcher.Place{Rank: v.Rank, Size: v.Size, LocalRank: -1}
	if v.Rank >= 0 { // then whatever launcher there is has started something else
		return place, nil
	}
	found, err := launcher.Find(Getenv)
	if errors.Is(err, launcher.ErrUnclear) && v.needsNoRank() {
		return place, nil
	}
	if found == nil || err != nil {
		return place, err
	}
	if v.Size >= 0 && found.Size >= 0 && v.Size != found.Size {
		return place, fmt.Errorf("TUTTI_SIZE is %d, but %s has started %d ranks", v.Size, found.Launcher, found.Size)
	}
	found.Size = max(found.Size, v.Size)
	return *found, nil
}

// needsNoRank reports whether this is an elastic process that finds its group through a directory or through doors.
func (v *Values) needsNoRank() bool { return v.Repairable && (v.Directory != nil || len(v.Join) > 0) }
