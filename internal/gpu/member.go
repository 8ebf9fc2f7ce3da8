package gpu

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
)

// Config describes a rank to its GPU.
type Config struct {
	Rank, Size int
	Host       []int    // the ranks that share its memory, in order
	Cards      [][]byte // theirs
	// Notices returns the shared memory of one of those. It is nil if the rank is alone.
	Notices func(index int) unsafe.Pointer
	Release func() // frees that memory
	Failure func() *failure.Notice
	Fail    func(*failure.Notice)
	Explain func(*failure.Notice) error
	Silence time.Duration
	Log     *slog.Logger
	// Transactional says that the program uses no result until the ranks have agreed that nothing failed. A failure then holds no stream.
	Transactional bool
}

// Member is one rank's use of a device.
type Member struct {
	Config
	device    *Device
	peers     []*peer // the ranks of this host, itself too
	own       *peer
	gated     bool  // a peer's kernel may touch its buffers, and its kernels a peer's
	sharing   bool  // all ranks have agreed that they can map each other's memory
	launchers []int // the first rank on each GPU; nil unless collectives are direct
	turns     turns
	queueing  sync.Mutex // keeps a stream's order and the engine's the same

	holds

	gateMu sync.Mutex
	gate   Pointer // 0 until it has been registered, and then constant

	mu     sync.Mutex // guards the peers' mappings
	closed bool

	// These belong to the engine's driver.
	withdrawn bool
	sends     int
}

type peer struct {
	card
	hasGPU    bool
	notices   *notices
	mappings  map[uint64]*Mapping
	freesSeen uint64
}

// card is what a rank tells the others of its GPU.
type card struct {
	Identity
	Sample Ref // memory for them to try mapping
}

// Card returns this process's card, or nil if it cannot share the device's memory.
func (d *Device) Card(log *slog.Logger) []byte {
	ref, err := d.exportBlock(&Block{At: d.relays})
	if err != nil {
		log.Warn("tutti: device memory will be staged through the host", "reason", err)
		return nil
	}
	encoded, _ := binary.Append(nil, binary.LittleEndian, card{d.self, ref})
	return encoded
}

func (d *Device) exportBlock(b *Block) (Ref, error) {
	a, err := d.driver.Locate(b.At)
	if err != nil {
		return Ref{}, err
	}
	return d.Export(a, b.At)
}

// Join returns a member that stages all it exchanges with other ranks, until Share.
func (d *Device) Join(config Config) *Member {
	m := &Member{Config: config, device: d}
	for i, rank := range config.Host {
		p := &peer{mappings: make(map[uint64]*Mapping)}
		p.hasGPU = binary.Read(bytes.NewReader(config.Cards[i]), binary.LittleEndian, &p.card) == nil
		if config.Notices != nil {
			p.notices = (*notices)(config.Notices(i))
		}
		if m.peers = append(m.peers, p); rank == config.Rank {
			m.own, p.Identity = p, d.self
		}
	}
	if config.Size == 1 {
		m.launchers = []int{0}
	}
	d.mu.Lock()
	d.members[m] = true
	d.mu.Unlock()
	d.tend()
	return m
}

// Try finds out whether this rank can map the memory of the others on its host. One on each GPU stands for all there.
func (m *Member) Try() error {
	tried := make(map[[16]byte]bool)
	for i, p := range m.peers {
		if p == m.own || !p.hasGPU || !m.own.hasGPU {
			continue
		}
		m.gated = true
		if sameProcess := p.Process == m.own.Process; sameProcess || !tried[p.GPU] {
			mapping, err := m.mapping(p, &p.Sample)
			if err != nil {
				return fmt.Errorf("cannot map the memory of rank %d: %w", m.Host[i], err)
			}
			mapping.Release()
			tried[p.GPU] = tried[p.GPU] || !sameProcess
		}
	}
	// A thread that waits for a held stream may have locked the driver, which must not hold up a repair.
	// The first operation then registers the gate, and the latest attempt in this process tells whether that will work.
	if m.gated {
		m.device.whileQuiet(func() { m.device.gateErr.Store(new(m.registerGate())) })
		if latest := m.device.gateErr.Load(); latest != nil {
			return *latest
		}
	}
	return nil
}

// registerGate opens the gate's memory to the GPU, if it is needed and is not open yet.
func (m *Member) registerGate() (err error) {
	m.gateMu.Lock()
	defer m.gateMu.Unlock()
	if m.gated && m.gate == 0 {
		m.gate, err = m.device.driver.Register(m.own.notices.gate())
	}
	return err
}

// Share says that Try has succeeded on every rank.
func (m *Member) Share() {
	m.sharing = m.own.hasGPU
	if len(m.Host) < m.Size || slices.ContainsFunc(m.peers, func(p *peer) bool { return !p.hasGPU }) {
		return
	}
	for rank := range m.peers {
		if m.launcherOf(rank) == rank {
			m.launchers = append(m.launchers, rank)
		}
	}
}

// launcherOf returns the rank that launches for another in a direct collective.
func (m *Member) launcherOf(rank int) int {
	return slices.IndexFunc(m.peers, func(p *peer) bool { return p.GPU == m.peers[rank].GPU })
}

// direct returns a rank's entry if messages to and from it need no staging, or else nil.
func (m *Member) direct(rank int) *peer {
	if i, here := slices.BinarySearch(m.Host, rank); here && (rank == m.Rank || m.sharing && m.peers[i].hasGPU) {
		return m.peers[i]
	}
	return nil
}

// mapping returns that of a peer's allocation, which the caller must release.
func (m *Member) mapping(p *peer, ref *Ref) (mapping *Mapping, err error) {
	if p.Process == m.own.Process {
		return m.device.Map(&p.Identity, ref)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if mapping = p.mappings[ref.ID]; mapping == nil {
		if mapping, err = m.device.Map(&p.Identity, ref); err != nil {
			return nil, err
		}
		p.mappings[ref.ID] = mapping
	}
	mapping.hold()
	return mapping, nil
}

func (p *peer) forget(id uint64) {
	if mapping := p.mappings[id]; mapping != nil {
		delete(p.mappings, id)
		mapping.Release()
	}
}

func (p *peer) forgetAll() {
	for id := range p.mappings {
		p.forget(id)
	}
}

func (m *Member) isClosed() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.closed
}

// forgetPeers lets go of the peers' memory. An operation that needs it maps it again.
func (m *Member) forgetPeers() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.peers {
		p.forgetAll()
	}
}

// Close lets its streams go on, and reports whether any was held. It frees the rest in the background. Its engine has closed.
func (m *Member) Close() (held bool) {
	d := m.device
	held = m.ReleaseStreams()
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	if m.own.notices != nil {
		m.own.notices.left.Store(true)
	}
	m.forgetPeers()
	d.mu.Lock()
	delete(d.members, m)
	d.mu.Unlock()
	if !m.gated {
		m.Release()
		return held
	}
	d.later(func() { // a kernel that is still queued will look at the gate
		m.gateMu.Lock()
		defer m.gateMu.Unlock()
		if m.gate != 0 {
			d.driver.Unregister(m.own.notices.gate())
		}
		m.gated = false
		m.Release()
	})
	return held
}
