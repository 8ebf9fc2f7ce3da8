package directory

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/tutti-ccl/tutti/internal/secret"
)

// recordVersion is the version of a record's format. Records outlive their run, so a later release may find them.
const recordVersion = 1

var errVersion = errors.New("another release of tutti wrote it")

// Phase says how far a process has got as a member.
type Phase string

// The phases.
const (
	Founding Phase = "founding" // it founds a group, unless it sees another process that does
	Running  Phase = "running"  // it may hold the state
	Closed   Phase = "closed"   // it left, and its program has no more to do
	Failed   Phase = "failed"   // it left before the job was done, or is proved dead
)

// Record is what a member of an elastic group says of itself. It never expires, since its process may only be paused.
type Record struct {
	Name       string   `json:"-"` // the name under which the store has it
	Version    int      `json:"version"`
	Token      uint64   `json:"token"` // random, and new for each Open
	Phase      Phase    `json:"phase"`
	Group      uint64   `json:"group"`      // random, and chosen by the founder
	Generation uint64   `json:"generation"` // rises with each change of the members
	Steps      uint64   `json:"steps"`      // the group has committed at least so many
	Process    Process  `json:"process"`
	Doors      []string `json:"doors"`
}

// Process has what another process under the same kernel needs to prove that this one is dead.
type Process struct {
	Host    string `json:"host"` // only a label
	Kernel  string `json:"kernel"`
	Network string `json:"network"` // its network namespace
	PIDs    string `json:"pids"`    // the namespaces in which PID and Started hold
	PID     int    `json:"pid"`
	Started string `json:"started"` // in the kernel's ticks
}

// Records is the records of one elastic job. Jobs in one place are told apart by their names and their secrets.
//
// A secret that the directory itself holds can be lost with it, and made anew by the next to come.
// So all processes that took theirs from the directory see each other's records, even if the secrets differ.
type Records struct {
	store       Store
	topic       string
	fingerprint string // of the secret
	isLocal     bool   // the secret is the directory's own
}

// localSuffix ends the names of the records whose writers took their secret from the directory.
const localSuffix = ".local"

// OpenRecords returns the records of a job, without waiting for a server. The caller must call UseSecret next.
func OpenRecords(at *url.URL, job string, needsTLS bool) (*Records, error) {
	store, err := openStore(at, needsTLS)
	return &Records{store: store, topic: "member-" + fingerprint(secret.Text{}, job)}, err
}

// UseSecret says which secret the job has, and whether that came from the directory.
func (r *Records) UseSecret(key secret.Text, fromDirectory bool) {
	r.fingerprint = fingerprint(key, "elastic")
	r.isLocal = fromDirectory
}

// NameFor returns the name for a new record.
func (r *Records) NameFor(token uint64) string {
	name := fmt.Sprintf("%s-%x", r.fingerprint, token)
	if r.isLocal {
		name += localSuffix
	}
	return name
}

func (r *Records) isOurs(name string) bool {
	return strings.HasPrefix(name, r.fingerprint+"-") || r.isLocal && strings.HasSuffix(name, localSuffix)
}

// Put writes a record, with as many of its doors as fit.
func (r *Records) Put(ctx context.Context, record Record) error {
	record.Version = recordVersion
	for {
		value, err := json.Marshal(record)
		if err != nil {
			return err
		}
		if len(value) <= MaxValue || len(record.Doors) == 0 {
			return r.store.Put(ctx, r.topic, record.Name, string(value))
		}
		record.Doors = record.Doors[:len(record.Doors)-1]
	}
}

// Get returns the record of that name, or the zero Record if there is none.
func (r *Records) Get(ctx context.Context, name string) (Record, error) {
	value, err := r.store.Get(ctx, r.topic, name)
	if err != nil || value == "" {
		return Record{}, err
	}
	return r.decode(name, value)
}

// All returns the job's records. It fails if it cannot parse one, since that one may stand for a living member.
func (r *Records) All(ctx context.Context) ([]Record, error) {
	values, err := r.store.Scan(ctx, r.topic, r.isOurs)
	if err != nil {
		return nil, err
	}
	var all []Record
	for name, value := range values {
		record, err := r.decode(name, value)
		if err != nil {
			return nil, err
		}
		all = append(all, record)
	}
	return all, nil
}

// Remove deletes a record. It succeeds too if there is none of that name.
func (r *Records) Remove(ctx context.Context, name string) error {
	return r.store.Remove(ctx, r.topic, name)
}

// Close releases the store, and leaves the records in it.
func (r *Records) Close() { r.store.Close() }

func (r *Records) decode(name, value string) (Record, error) {
	record := Record{Name: name}
	err := json.Unmarshal([]byte(value), &record)
	if record.Version > recordVersion {
		err = fmt.Errorf("%w, in version %d", errVersion, record.Version)
	} else if err == nil && record.Phase == "" {
		err = errors.New("it has no phase")
	}
	if err != nil {
		return Record{}, fmt.Errorf("cannot read the record %s-%s: %w; remove it if its job is over, or set TUTTI_JOB to a new name",
			r.topic, name, err)
	}
	return record, nil
}
