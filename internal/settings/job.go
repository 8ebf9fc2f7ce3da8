package settings

import (
	"errors"
	"io"
	"os"
	"strings"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Getenv reads the environment. The C library puts C's in its place.
var Getenv = os.Getenv

// Key returns what connections prove.
func (v *Values) Key() wire.Secret {
	key := wire.SecretOf(v.Secret.Reveal())
	key.TLS = v.TLS
	return key
}

// EnsureSecret fails unless there is one, the rendezvous holds one, or the user has chosen to do without.
func (v *Values) EnsureSecret() (err error) {
	switch {
	case v.Secret.IsSet():
	case v.Directory != nil && v.Directory.Scheme == "file":
		v.Secret, err = directory.SecretIn(v.Directory.Path)
	case v.Insecure && !v.TLS:
		v.Secret = secret.Of("none")
	default:
		err = errors.New("it needs a secret: set TUTTI_SECRET or TUTTI_SECRET_FILE, long, random and the same for all; or let anyone in with TUTTI_INSECURE=on, and no TLS")
	}
	return err
}

func parseSecretFile(v *Values, path string) error {
	const limit = 4 << 10
	if v.Secret.IsSet() { // which is given too, or inherited
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, limit+1))
	v.Secret = secret.Of(strings.TrimSpace(string(content)))
	if err == nil && (!v.Secret.IsSet() || len(content) > limit) {
		err = errors.New("the file is empty, or longer than 4 KiB")
	}
	return err
}

func parseRendezvous(v *Values, text string) (err error) {
	v.Rendezvous = text
	if v.Directory, err = directory.Parse(text); v.Directory != nil || err != nil {
		return err
	}
	return checkAddress(text, 1)
}

func parseTLS(v *Values, text string) error {
	if err := parseBool(&v.TLS, text); err != nil || !v.TLS {
		return err
	}
	if v.RDMA && !v.TCP {
		return errors.New("TUTTI_TRANSPORT has rdma and not tcp, and RDMA would cross the network in clear")
	}
	v.RDMA = false
	return nil
}

func parseMetrics(v *Values, text string) error {
	if v.Metrics = text; !strings.Contains(text, ":") {
		v.Metrics = "127.0.0.1:" + text
	}
	if checkAddress(v.Metrics, 1) != nil {
		return errors.New("want a port, or host:port, such as 0.0.0.0:9400 for every interface")
	}
	return nil
}
