package main

import (
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire"
)

func TestTheVersionIsThatOfThePythonPackage(t *testing.T) {
	project, err := os.ReadFile("../../pyproject.toml")
	check(t, err)
	declared := regexp.MustCompile(`(?m)^version = "(.+)"$`).FindSubmatch(project)
	if declared == nil {
		t.Fatal("pyproject.toml has no version")
	}
	want := fmt.Sprintf("tutti %s (wire version %d)\n", declared[1], wire.Version)
	if got, _ := invoke(t, 0, "--version"); got != want {
		t.Errorf("got %q, want %q: change version.go along with pyproject.toml", got, want)
	}
}
