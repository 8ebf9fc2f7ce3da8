package e2e

import (
	"flag"
	"io/fs"
	"os"
	"path"
	"regexp"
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

func TestTheDocsLinkToFilesThatExist(t *testing.T) {
	pages, err := fs.Glob(os.DirFS(".."), "docs/*.md")
	must(t, err)
	for _, name := range append(pages, "README.md", "CHANGELOG.md") {
		page, err := os.ReadFile(path.Join("..", name))
		must(t, err)
		page = regexp.MustCompile("(?s)```.*?```").ReplaceAll(page, nil) // a call of a generic function looks like a link
		for _, link := range regexp.MustCompile(`\w\]\(([\w./-]+)[#)]`).FindAllSubmatch(page, -1) {
			if _, err := os.Stat(path.Join("..", path.Dir(name), string(link[1]))); err != nil {
				t.Errorf("%s links to %s, which does not exist", name, link[1])
			}
		}
	}
}
