package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// The compiler has dropped the zero of a member that an initializer left out. The fake driver runs no PTX, so only a GPU would notice.
func TestNoKernelReadsARegisterBeforeItWritesIt(t *testing.T) {
	files, _ := filepath.Glob("../kernels/*.ptx")
	if len(files) == 0 {
		t.Fatal("there is no PTX")
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for _, kernel := range strings.Split(string(text), ".entry ")[1:] {
			if undefined := undefinedRegisters(kernel); len(undefined) > 0 {
				t.Errorf("%s may read %v before it writes them", kernel[:strings.Index(kernel, "(")], undefined)
			}
		}
	}
}

func TestARegisterThatOnlyOneBranchWritesIsFound(t *testing.T) {
	const kernel = `
		mov.u32 %r1, %tid.x;
		@%p1 bra $L__BB0_2;
		mov.u64 %rd1, 0;
		$L__BB0_2:
		st.u32 [%rd1], %r1;
		ret;`
	if got := undefinedRegisters(kernel); !slices.Equal(got, []string{"%rd1"}) {
		t.Errorf("got %v", got)
	}
}

var (
	register = regexp.MustCompile(`%(rd|rs|r|fd|f)\d+`)
	// A statement has a guard, a name, a first operand that may be a vector, and the other operands.
	statement = regexp.MustCompile(`^[\s{]*(@!?%\w+\s+)?([a-z][\w.]*)\s*(\{[^}]*\}|[^,;]*)(.*);`)
)

// undefinedRegisters follows each read of a kernel backwards, and returns the registers for which it comes to the start and to no write.
func undefinedRegisters(kernel string) (undefined []string) {
	lines := strings.Split(kernel, "\n")
	before, writes, reads := make([][]int, len(lines)+1), make([][]string, len(lines)), make(map[string][]int)
	for i, line := range lines {
		parts := statement.FindStringSubmatch(line)
		if parts == nil {
			before[i+1] = append(before[i+1], i)
			continue
		}
		guard, name, first, others := parts[1], strings.Split(parts[2], ".")[0], parts[3], parts[4]
		if guard != "" || name != "bra" && name != "ret" {
			before[i+1] = append(before[i+1], i)
		}
		switch name {
		case "bra":
			target := slices.IndexFunc(lines, func(l string) bool { return strings.TrimSpace(l) == first+":" })
			before[target] = append(before[target], i)
		case "st", "red", "nanosleep":
			others += first
		default:
			writes[i] = register.FindAllString(first, -1)
		}
		for _, r := range register.FindAllString(others, -1) {
			reads[r] = append(reads[r], i)
		}
	}
	for r, pending := range reads {
		for seen := make(map[int]bool); len(pending) > 0 && pending[0] != 0; pending = pending[1:] {
			for _, earlier := range before[pending[0]] {
				if !seen[earlier] && !slices.Contains(writes[earlier], r) {
					seen[earlier], pending = true, append(pending, earlier)
				}
			}
		}
		if len(pending) > 0 {
			undefined = append(undefined, r)
		}
	}
	return undefined
}
