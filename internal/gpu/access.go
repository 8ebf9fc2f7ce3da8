package gpu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// A driver may grant peer access that does not work, as where an IOMMU or a PCI switch drops what one GPU sends another.
// So each device has a sample, which is memory that it never frees, and a peer tests its access on that with data.
// The first word of a sample identifies its device. Network adapters test their access on the second. A peer may write
// any other word, but only with that word's pattern.

// sampleSize leaves a peer little chance of choosing a word that another has written before.
const sampleSize = 64 << 10

// PeerInfo is what a rank tells the others about its GPU, through the peer table.
type PeerInfo struct {
	Identity
	Shares bool // the rank lets the others of its host map its memory
	Apart  bool // the rank is to be treated as if no other used its GPU
	Sample Ref  // valid if Shares is set
}

// SameGPU reports whether two different ranks are to be treated as sharing one GPU.
func (p *PeerInfo) SameGPU(other *PeerInfo) bool {
	return p.GPU == other.GPU && !p.Apart && !other.Apart
}

// EncodePeerInfo returns a rank's encoded PeerInfo. It does not share if CUDA IPC cannot export the device's memory.
func (d *Device) EncodePeerInfo(shares, apart bool, log *slog.Logger) []byte {
	info := PeerInfo{Identity: d.self, Apart: apart}
	if shares {
		var err error
		if info.Sample, err = d.exportSample(); err != nil {
			log.Warn("tutti: device memory will be staged through the host", "reason", err)
		}
		info.Shares = err == nil
	}
	encoded, _ := binary.Append(nil, binary.LittleEndian, info) // its size is fixed, so this cannot fail
	return encoded
}

// DecodePeerInfo decodes a rank's PeerInfo. It reports false if the rank has published none.
func DecodePeerInfo(encoded []byte) (info PeerInfo, ok bool) {
	_, err := binary.Decode(encoded, binary.LittleEndian, &info)
	return info, err == nil
}

func (id *Identity) mark() uint64 { return id.Process + uint64(id.Ordinal) }

// fillSample marks the sample as this device's, and zeroes the rest.
func (d *Device) fillSample() error {
	words := make([]uint64, sampleSize/8)
	words[0] = d.self.mark()
	onHost := memory.View{Data: unsafe.Pointer(&words[0]), Length: len(words), Type: elem.Uint64}
	return d.Copy(d.View(d.sample, len(words), elem.Uint64), onHost)
}

// accessTestLimit is far more than two small kernels take. They may be stuck behind a stream that waits for a peer.
const accessTestLimit = 5 * time.Second

// TestAccess has a kernel read and write a peer's sample. A peer that has passed once is not tested again.
func (d *Device) TestAccess(peer *PeerInfo) error {
	if _, passed := d.accessible.Load(peer.Identity); passed || peer.Identity == d.self {
		return nil
	}
	mapping, err := d.Map(&peer.Identity, &peer.Sample)
	if err != nil {
		return err
	}
	config := WorkerConfig{Stream: d.copyStream, Slot: copyStreamSlot, Blocks: 1, HostDriven: true, Reads: 3}
	config.Stages = []Stage{{Kernel: Kernel{Family: CopyFamily}}}
	w, err := d.NewWorker(config)
	if err != nil {
		mapping.Release()
		return err
	}
	w.Adopt(mapping)
	ctx, cancel := context.WithTimeout(context.Background(), accessTestLimit)
	defer cancel()
	if err = d.exchangeWords(ctx, w, mapping.Address(&peer.Sample), peer.mark()); ctx.Err() != nil {
		return fmt.Errorf("the test of peer access did not end: %w", err) // so its kernel keeps its memory
	}
	w.Release()
	w.Retire()
	if err == nil {
		d.accessible.Store(peer.Identity, true)
	}
	return err
}

func (d *Device) exchangeWords(ctx context.Context, w *Worker, sample Pointer, mark uint64) error {
	run := func(t Ticket) (err error) {
		broken := d.WaitUnless(ctx.Err, func() (done bool) {
			done, err = w.Done(t)
			return done || err != nil
		})
		return errors.Join(broken, err)
	}
	spot := sample + adapterSampleSize + Pointer(8*(d.self.mark()%((sampleSize-adapterSampleSize)/8)))
	pattern := ^uint64(spot - sample)
	at, words := w.list.NewJob(3)
	words[0], words[1], words[2] = ^mark, pattern, 0
	w.Add(CopyTask(at, sample, 8))
	if err := run(w.Add(CopyTask(spot, at+8, 8))); err != nil {
		return err
	}
	if err := run(w.Add(CopyTask(at+16, spot, 8))); err != nil {
		return err
	}
	switch {
	case words[0] != mark:
		return errors.New("its memory reads wrongly through peer access")
	case words[2] != pattern:
		return errors.New("what is written to its memory through peer access is lost")
	}
	return nil
}
