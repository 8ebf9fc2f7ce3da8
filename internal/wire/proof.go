package wire

import (
	"crypto/hmac"
	"crypto/sha256"
	"net"
)

// ProveOn returns the proof that the sender of a message on a connection has the secret. The connection may have been
// made under another secret. Under TLS the proof covers the session too, so that it cannot be relayed to another connection.
func (s Secret) ProveOn(conn net.Conn, message []byte) []byte {
	const label = "EXPORTER-tutti-channel"
	mac := hmac.New(sha256.New, s.reveal())
	mac.Write([]byte(label))
	if encrypted, ok := conn.(*TLSConn); ok {
		state := encrypted.session().ConnectionState()
		binding, _ := state.ExportKeyingMaterial(label, nil, sha256.Size) // cannot fail in TLS 1.3
		mac.Write(binding)
	}
	mac.Write(message)
	return mac.Sum(nil)
}
