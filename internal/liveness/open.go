package liveness

import (
	"crypto/hmac"
	"errors"
	"slices"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// This file opens channels on a control connection.
//
// The connection's handshake has proved the secret of only one communicator, and a process could claim to be any other.
// So each end of a channel proves its own communicator's secret, in answer to the challenge with which the other end
// began the connection. An end that watches sends an openFrame, and the other answers with an openedFrame or a closedFrame.

// errRankClosed is the refusal of a process that is alive.
var errRankClosed = errors.New("its process has closed the communicator")

// requestOpen asks the other end for a channel. The request waits for the challenge if that has not come.
func (conn *connection) requestOpen(c *channel) {
	if conn.channels[c] == nil {
		conn.channels[c] = new(attachment)
	}
	if conn.theirChallenge != nil {
		conn.queueProof(openFrame, c)
	}
}

func (conn *connection) queueProof(kind frameKind, c *channel) {
	f := frame{Kind: kind, From: c.local, To: c.remote, Number: uint64(c.endpoint.rank)}
	f.Payload = conn.proof(c.endpoint.secret, conn.theirChallenge, f)
	conn.queue(&f)
}

// proof returns the Payload with which a frame shows that its sender has a secret.
func (conn *connection) proof(secret wire.Secret, challenge []byte, f frame) []byte {
	f.Payload = challenge
	return secret.ProveOn(conn.socket, wire.Encode(&f))
}

func (conn *connection) receiveChallenge(challenge []byte) {
	if conn.theirChallenge != nil || len(challenge) == 0 {
		return
	}
	conn.theirChallenge = slices.Clone(challenge)
	p := conn.peer
	p.learnAddress(conn)
	p.noteNewConnection()
	for c := range conn.channels {
		conn.queueProof(openFrame, c)
	}
}

func (conn *connection) receiveOpen(f *frame) {
	if f.Kind == openedFrame && conn.isOpen(conn.peer.channels[f.channelID()]) {
		return // both ends asked at once
	}
	e := endpoints[f.To]
	if e == nil && f.Kind == openFrame {
		conn.queue(&frame{Kind: closedFrame, From: f.To, To: f.From})
	}
	// An Endpoint that has not started does not answer. It will ask for the channel itself, or be asked again at a tick.
	if e == nil || !conn.isGenuine(e, f) {
		return
	}
	c := e.channel(int(f.Number))
	if f.Kind == openFrame {
		conn.queueProof(openedFrame, c)
		conn.markDue(c) // the other end drops messages while it is asking, even if this end was open
	}
	if conn.isOpen(c) {
		return
	}
	conn.channels[c] = &attachment{open: true}
	c.heard, c.late, c.refusal = true, false, nil
	c.peer.hadChannel = true
	c.noteChange()
	conn.markDue(c) // the last message may have been lost with another connection
	if c.needsLifeline() {
		conn.peer.makeLifelines()
	}
}

// isGenuine reports whether a frame comes from a rank of an Endpoint's communicator, on a connection to that rank's process.
func (conn *connection) isGenuine(e *Endpoint, f *frame) bool {
	rank := int(f.Number)
	if conn.theirChallenge == nil || !e.admits(rank) {
		return false
	}
	own, theirs := &e.config.Peers[e.rank], &e.config.Peers[rank]
	return theirs.Token == f.From && keyOf(own, theirs, e.secret.TLS) == conn.peer.key &&
		hmac.Equal(f.Payload, conn.proof(e.secret, conn.challenge, *f))
}
