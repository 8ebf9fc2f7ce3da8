package operation

import (
	"context"
	"time"
)

// StartSmall is set by package tutti, for the C library. It is the method startSmall of tutti.Comm, whose type cannot be
// named here. Passing the arguments as interfaces instead would allocate, which costs as much as the call.
var StartSmall any

// Cancellable returns a new context that ends when it is cancelled, or after a timeout unless that is 0.
func Cancellable(timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(context.Background())
	}
	return context.WithTimeout(context.Background(), timeout)
}
