package e2e

import (
	"flag"
	"go/build"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/settings"
)

var update = flag.Bool("update", false, "rewrite the table in docs/settings.md")

func TestTheDocsShowTheSettingsTable(t *testing.T) {
	const name = "../docs/settings.md"
	page, err := os.ReadFile(name)
	must(t, err)
	want := regexp.MustCompile(`(?m)^\| Variable.*\n(\|.*\n)*`).ReplaceAllLiteral(page, []byte(settings.Markdown()))
	if *update {
		must(t, os.WriteFile(name, want, 0o644))
	} else if !strings.Contains(string(page), settings.Markdown()) {
		t.Error("the table is out of date: run go test ./e2e -run Docs -update")
	}
}

func TestImportsPointDownTheTableOfPackages(t *testing.T) {
	const module = "github.com/tutti-ccl/tutti"
	page, err := os.ReadFile("../docs/architecture.md")
	must(t, err)
	var order []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\.|capi|etcd|metrics|elastic|transfer|cuda|fault|rdma|cmd/.*?|internal/.*?)` \\|").FindAllSubmatch(page, -1) {
		order = append(order, string(row[1]))
	}
	internal, _ := filepath.Glob("../internal/*")
	if len(order) < len(internal) {
		t.Fatalf("the table has %d packages, and internal/ has %d", len(order), len(internal))
	}
	for i, dir := range order {
		pkg, err := build.ImportDir(filepath.Join("..", dir), 0)
		must(t, err)
		for _, path := range pkg.Imports {
			if rest, ours := strings.CutPrefix(path, module); ours && slices.Index(order, filepath.Join(".", rest)) <= i {
				t.Errorf("%s imports %s, which is not below it", dir, path)
			}
		}
	}
}
