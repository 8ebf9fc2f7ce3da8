package settings

import (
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
	if found == nil || err != nil {
		return place, err
	}
	if v.Size >= 0 && found.Size >= 0 && v.Size != found.Size {
		return place, fmt.Errorf("TUTTI_SIZE is %d, but %s has started %d ranks", v.Size, found.Launcher, found.Size)
	}
	found.Size = max(found.Size, v.Size)
	return *found, nil
}
