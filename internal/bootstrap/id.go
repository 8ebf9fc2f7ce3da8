package bootstrap

import (
	"fmt"
)

// ID leads to a rendezvous, and holds its secret. tutti.ID and ncclUniqueId have the same bytes.
type ID [128]byte

// RedactedIDPrefix begins an ID that is shown without its secret.
const RedactedIDPrefix = "tutti.ID("

// String identifies the ID without its secret.
func (id ID) String() string { return fmt.Sprintf("%s%x…)", RedactedIDPrefix, id[:8]) }

// Format prints what String returns, whatever the verb.
func (id ID) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte(id.String())) }
