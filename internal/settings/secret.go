package settings

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Key returns the secret in the form that a connection's handshake proves.
func (v *Values) Key() wire.Secret {
	key := wire.SecretOf(v.Secret.Reveal())
	key.TLS = v.TLS
	return key
}

// EnsureSecret fails unless a secret is set, the rendezvous holds one, or the user has chosen to do without.
func (v *Values) EnsureSecret() (err error) {
	switch {
	case v.Secret.IsSet():
	case v.Directory != nil && v.Directory.Scheme == "file":
		v.Secret, err = directory.SecretIn(v.Directory.Path)
	case v.Insecure && !v.TLS:
		v.Secret = secret.Of("none")
	default:
		err = errors.New("it needs a secret: set TUTTI_SECRET or TUTTI_SECRET_FILE, long, random and the same for all; " +
			"or let anyone in with TUTTI_INSECURE=on, and no TLS")
	}
	return err
}

// parseSecret makes all runs of white space alike,
// so that a secret of several words or lines is the same however it was saved or pasted.
func parseSecret(v *Values, text string) error {
	v.Secret = secret.Of(strings.Join(strings.Fields(parse.Trim(text)), " "))
	return nil
}

// parseSecretFile never puts the path in an error, because it may be the secret itself.
func parseSecretFile(v *Values, path string) error {
	const limit = 4 << 10
	if v.Secret.IsSet() { // TUTTI_SECRET is set too, or the secret is inherited
		return nil
	}
	content, err := readText(path, limit+1)
	if withPath, ok := errors.AsType[*fs.PathError](err); ok {
		err = withPath.Err
	}
	if err != nil {
		return fmt.Errorf("cannot read the file that it names: %w; if it is the secret itself, put that in TUTTI_SECRET", err)
	}
	if parse.Trim(content) == "" || len(content) > limit {
		return errors.New("the file is empty, or longer than 4 KiB")
	}
	return parseSecret(v, content)
}

// readText returns the start of a file, decoded as its byte-order mark says. A file without one may hold any bytes.
func readText(path string, limit int64) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), limit))
	return string(content), err
}
