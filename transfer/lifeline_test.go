package transfer_test

import (
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tutti-ccl/tutti/transfer"
)

// proxy passes connections on to one address.
type proxy struct {
	net.Listener
	gate      sync.Mutex     // held to keep new connections waiting
	near, far []*net.TCPConn // its connections to those that dial, and to the address
}

func startProxy(t *testing.T, to string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	p := &proxy{Listener: listener}
	t.Cleanup(func() {
		_ = listener.Close()
		p.gate.Lock()
		defer p.gate.Unlock()
		for _, conn := range slices.Concat(p.near, p.far) {
			_ = conn.Close()
		}
	})
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			p.pass(conn, to)
		}
	}()
	return p
}

func (p *proxy) pass(in net.Conn, to string) {
	p.gate.Lock()
	defer p.gate.Unlock()
	out, err := net.Dial("tcp", to)
	if err != nil {
		_ = in.Close()
		return
	}
	p.near, p.far = append(p.near, in.(*net.TCPConn)), append(p.far, out.(*net.TCPConn))
	forward := func(dst, src net.Conn) {
		_, err := io.Copy(dst, src)
		if err == nil { // only an orderly end is passed on
			_ = dst.Close()
		}
	}
	go forward(in, out)
	go forward(out, in)
}

func TestALinkOutlivesAProxyThatEndsItsConnections(t *testing.T) {
	for _, how := range []string{"close", "reset here", "reset at the peer"} {
		t.Run(how, func(t *testing.T) {
			tcp := path{Transport: "tcp"}
			a, peer := tcp.listen(t, 0), spawn(t, role{Path: tcp, Size: 8})
			own, between := a.region("own", transfer.Private, 8), startProxy(t, peer.region.Peer())
			must(t, a.Link(bounded(t), between.Addr().String())...)
			between.gate.Lock()
			conns := between.near
			if how == "reset at the peer" {
				conns = between.far
			}
			for _, conn := range conns {
				if how != "close" {
					_ = conn.SetLinger(0) // it may have closed already
				}
				_ = conn.Close()
			}
			if how == "reset here" {
				until(t, "the lifeline broke", a.LacksALifeline)
			}
			between.gate.Unlock()
			until(t, "the lifeline was restored", func() bool { return !a.LacksALifeline() })
			must(t, a.Do(bounded(t), transfer.Pull(own.Region, peer.region, own.all())))
			peer.kill()
			err := a.await(transfer.Unlinked).Err
			if err == nil || strings.Contains(err.Error(), "silent") {
				t.Errorf("got %v", err)
			}
		})
	}
}
