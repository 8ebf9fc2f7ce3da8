// Package need skips a test that this machine cannot run, and says why.
// With FAIL_ON_SKIP set, as in CI, it fails the test instead.
package need

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Skip skips the test because it needs something that is missing, or fails it if FAIL_ON_SKIP is set.
func Skip(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("FAIL_ON_SKIP") != "" {
		t.Fatal("needs", what)
	}
	t.Skip("needs", what)
}

// Program skips the test unless a program is on the PATH.
func Program(t testing.TB, name string) {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		Skip(t, "the program "+name)
	}
}

// Torch returns a Python that has PyTorch, or skips the test.
func Torch(t testing.TB) string {
	t.Helper()
	python := os.Getenv("PYTHON_WITH_TORCH")
	if python == "" {
		Skip(t, "PYTHON_WITH_TORCH, a Python with PyTorch")
	}
	return python
}

// Namespaces skips the test unless it may make network and mount namespaces.
func Namespaces(t testing.TB) {
	t.Helper()
	Program(t, "unshare")
	if exec.Command("unshare", "--net", "--mount", "true").Run() != nil {
		Skip(t, "root, to make namespaces")
	}
}

// DefaultSettings unsets every TUTTI_ variable, so that the caller's shell cannot change a test.
func DefaultSettings() {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(strings.ToUpper(name), "TUTTI_") {
			_ = os.Unsetenv(name)
		}
	}
}

// Watch makes go test discard its cached result when anything below a directory changes. A test needs that if its child
// processes read those files, since go test tracks only what the test process itself opens.
func Watch(dir string) {
	_ = filepath.WalkDir(dir, func(string, fs.DirEntry, error) error { return nil })
}

// Snapshot returns a new git repository that holds a checkout's files as they are now. The same files give the same
// commit, so what is built from it comes from the build cache.
func Snapshot(t testing.TB, checkout string) string {
	t.Helper()
	Program(t, "git")
	Watch(checkout)
	into := t.TempDir()
	const script = `cd "$0"; git ls-files -zco --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -xC "$1"
		export GIT_AUTHOR_DATE='@1000000000 +0000' GIT_COMMITTER_DATE='@1000000000 +0000'
		cd "$1"; git init -q; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm copy`
	if output, err := exec.Command("sh", "-ec", script, checkout, into).CombinedOutput(); err != nil {
		Skip(t, "a git checkout: "+string(output))
	}
	return into
}
