//go:build cgo

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// addressID is the ID that is made under NCCL_COMM_ID. It says where rank 0 will listen, so every process that has the same
// variables makes the same one. It holds nothing of TUTTI_SECRET, which must stay safe from whoever can read an ID.
type addressID struct {
	Magic   [8]byte // addressMagic, where any other ID has random bytes
	Version uint8
	// Guarded says that the maker has a secret, or has chosen to do without, and so expects the same of every rank.
	Guarded bool
	// Address is host:port, and zeros after it. It is empty if it would not fit, or is a directory's URL, which may hold a password.
	Address [118]byte
}

var addressMagic = [8]byte([]byte("tutti at"))

const addressVersion = 1

// newAddressID returns the ID for ranks that meet at NCCL_COMM_ID, or at TUTTI_RENDEZVOUS if that is set too.
func newAddressID(address string, options []tutti.Option) (id bootstrap.ID, err error) {
	if _, err := settings.Resolve(nil, options); err != nil {
		return id, invalid("%v", err)
	}
	values, err := settings.Resolve(nil, append(options, rendezvousAt(address)))
	if err != nil {
		return id, invalid("NCCL_COMM_ID stands for TUTTI_RENDEZVOUS: %v", err)
	}
	a := addressID{Magic: addressMagic, Version: addressVersion, Guarded: values.Secret.IsSet() || values.Insecure}
	if values.Directory == nil && len(values.Rendezvous) <= len(a.Address) {
		copy(a.Address[:], values.Rendezvous)
	}
	_, err = binary.Encode(id[:], binary.LittleEndian, a)
	return id, err
}

func rendezvousAt(address string) tutti.Option {
	return tutti.WithRendezvous(cmp.Or(getenv(settings.Rendezvous.Variable), address))
}

// initRankCall is one rank's call of ncclCommInitRank.
type initRankCall struct {
	id         bootstrap.ID
	size, rank int
	options    []tutti.Option
}

// prepare reads the variables, and returns the function that joins. The ID
// says where the ranks meet. If it does not, NCCL_COMM_ID does.
func (j initRankCall) prepare() (createFunc, error) {
	var a addressID
	_, _ = binary.Decode(j.id[:], binary.LittleEndian, &a) // the sizes are equal
	own := ncclVariable("NCCL_COMM_ID")
	if a.Magic != addressMagic {
		return j.byOrdinaryID(own), nil
	}
	address := cmp.Or(string(bytes.TrimRight(a.Address[:], "\x00")), own, getenv(settings.Rendezvous.Variable))
	switch {
	case a.Version != addressVersion:
		return nil, invalid("the ID was made by another version of tutti")
	case address == "":
		return nil, misused(fmt.Sprintf("an ID carries only a host:port of up to %d bytes: "+
			"give this rank the NCCL_COMM_ID or TUTTI_RENDEZVOUS of the ID's maker", len(a.Address)))
	}
	options, guarded := j.optionsAt(address)
	if a.Guarded && !guarded {
		return nil, misused("an ID from NCCL_COMM_ID carries no secret: " +
			"give this rank the TUTTI_SECRET, TUTTI_SECRET_FILE or TUTTI_INSECURE of the ID's maker")
	}
	return func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
		return initAtAddress(ctx, o, options, guarded)
	}, nil
}

// byOrdinaryID joins by an ID that NewID made. If the bytes are no ID at all and there is an address, it meets the others there.
func (j initRankCall) byOrdinaryID(address string) createFunc {
	join := func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
		return communicator.Init(ctx, j.id, j.size, j.rank, withSettings(o, j.options))
	}
	if address == "" {
		return join
	}
	options, guarded := j.optionsAt(address)
	return func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
		c, err := join(ctx, o)
		if errors.Is(err, tutti.ErrInvalidArgument) {
			return initAtAddress(ctx, o, options, guarded)
		}
		return c, err
	}
}

// optionsAt returns the options that meet at an address, and whether tutti's own settings decide who may join.
func (j initRankCall) optionsAt(address string) (options []tutti.Option, guarded bool) {
	options = append(options, j.options...)
	options = append(options, rendezvousAt(address), tutti.WithSize(j.size), tutti.WithRank(j.rank))
	values, err := settings.Resolve(nil, options)
	// InitFromEnv reports a bad setting, and TLS without a secret.
	return options, err != nil || values.EnsureSecret() == nil || values.TLS
}

var warnOfNoSecret = sync.OnceFunc(func() {
	slog.Warn("tutti: NCCL_COMM_ID has no secret, so whoever can reach it can join: set TUTTI_SECRET")
})

// initAtAddress joins at the address in options. Unless guarded, it does so with a secret that everyone knows.
func initAtAddress(
	ctx context.Context, o communicator.CreateOptions, options []tutti.Option, guarded bool,
) (*communicator.Communicator, error) {
	if !guarded {
		warnOfNoSecret()
		options = append(options, tutti.WithSecret("NCCL_COMM_ID"))
	}
	return communicator.InitFromEnv(ctx, withSettings(o, options))
}
