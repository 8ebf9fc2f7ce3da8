package e2e

import (
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// importsOfPackages returns the module's packages that each of them imports, by directory. It leaves out examples and what only tests use.
func importsOfPackages(t *testing.T) map[string][]string {
	const module = "github.com/tutti-ccl/tutti"
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"/...").Output()
	must(t, err)
	leftOut := regexp.MustCompile(`^(examples/|e2e$|python/|internal/testutil/)|/(gen|\w+test)$`)
	imports := make(map[string][]string)
	for line := range strings.Lines(string(listing)) {
		var dirs []string
		for _, name := range strings.Fields(line) {
			if rest, ours := strings.CutPrefix(name, module); ours {
				dirs = append(dirs, path.Join(".", rest))
			}
		}
		if !leftOut.MatchString(dirs[0]) {
			imports[dirs[0]] = dirs[1:]
		}
	}
	return imports
}

func TestImportsPointDownTheTablesOfPackages(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	must(t, err)
	var order []string
	for _, row := range regexp.MustCompile(`(?m)^\| \[.*?\]\((.*?)\) \|`).FindAllSubmatch(page, -1) {
		order = append(order, path.Join("docs", string(row[1])))
	}
	imports := importsOfPackages(t)
	for _, dir := range order {
		if _, exists := imports[dir]; !exists {
			t.Errorf("the tables list %s, which is no package", dir)
		}
	}
	for dir, imported := range imports {
		place := slices.Index(order, dir)
		if place < 0 {
			t.Errorf("the tables do not list %s", dir)
		}
		for _, other := range imported {
			if slices.Index(order, other) <= place {
				t.Errorf("%s imports %s, which is not below it", dir, other)
			}
		}
	}
}

// The order of the tables would allow these imports, but each would tie together two parts that are meant to be read alone.
func TestPackagesKeepToTheirSeams(t *testing.T) {
	forbidden := []struct{ from, to, because string }{
		{`^internal/(engine|progress)`, `^internal/(algo|gpu|topo|transport/)`, "the engine knows no algorithm, device or transport"},
		{`^internal/(algo|plan)`, `^internal/transport/`, "plans know no transport"},
		{`^internal/(bootstrap|monitor|liveness|member)`, `^internal/(engine|algo|plan|gpu)`, "the control path is apart from the data path"},
		{`^internal/transport/(link|tcp|verbs|shm)`, `^internal/(inject|settings)`, "faults and settings come from outside a transport"},
		{`^internal/(communicator|onesided|rma|transport/link)`, `/verbs$`, "RDMA is one transport.Provider among others"},
		{`^\.$`, `^internal/(engine|monitor|algo|gpu)`, "the API reaches these only through the communicator"},
	}
	for dir, imported := range importsOfPackages(t) {
		for _, rule := range forbidden {
			for _, other := range imported {
				if regexp.MustCompile(rule.from).MatchString(dir) && regexp.MustCompile(rule.to).MatchString(other) {
					t.Errorf("%s imports %s, but %s", dir, other, rule.because)
				}
			}
		}
	}
}
