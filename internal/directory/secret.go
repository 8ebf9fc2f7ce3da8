package directory

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/secret"
)

const secretName = "secret"

// SecretIn returns the secret that a directory holds. The first process to ask makes it, in a file that only its user can
// read.
func SecretIn(directory string) (secret.Text, error) {
	key, err := readSecret(directory)
	if !isMissing(err) {
		return key, err
	}
	_, err = fileStore(directory).write(secretName, rand.Text(), os.Link)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return secret.Text{}, fmt.Errorf("cannot leave a secret in the directory: %w", err)
	}
	return readSecret(directory)
}

// RestoreSecret makes a directory hold the secret again, if that was removed or replaced.
func RestoreSecret(directory string, key secret.Text) error {
	found, err := readSecret(directory)
	if err == nil && found.Reveal() == key.Reveal() {
		return nil
	}
	_, err = fileStore(directory).write(secretName, key.Reveal(), os.Rename)
	return err
}

// readSecret gives the same secret however an editor has saved the file.
func readSecret(directory string) (secret.Text, error) {
	path := filepath.Join(directory, secretName)
	content, info, err := readFile(path)
	if err != nil {
		return secret.Text{}, err
	}
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), content)
	text = strings.Join(strings.Fields(parse.Trim(text)), " ") // as in TUTTI_SECRET
	isPrivate := int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() && info.Mode().Perm()&0o077 == 0
	if err != nil || text == "" || !isPrivate {
		return secret.Text{}, fmt.Errorf("%s is empty, or is not this user's alone: remove it, or set TUTTI_SECRET", path)
	}
	return secret.Of(text), nil
}
