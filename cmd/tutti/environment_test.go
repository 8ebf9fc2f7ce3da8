package main

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestASecretInTheWrongVariableIsNotEchoed(t *testing.T) {
	for _, test := range []struct{ environment, want string }{
		{"TUTTI_SECRET_FILE=hush", "put that in TUTTI_SECRET"},
		{"TUTTI_SECRET_FILE=" + strings.Repeat("hush", 100), "too long"},
		{"TUTTI_SECRET_FILE=hush|TUTTI_SECRET=another|TUTTI_TRANSPORT=shm", ""},
		{"TUTTI_LOG=warn\rTUTTI_SECRET=hush", "TUTTI_LOG runs on into TUTTI_SECRET"},
		{"TUTTI_SECRET=hush\rTUTTI_TLS=on", "TUTTI_SECRET runs on into TUTTI_TLS"},
		{"TUTTI_SECRET=hush|\ufeffTUTTI_SECRET=hush-hush", "TUTTI_SECRET has two values"},
	} {
		for _, args := range []string{"doctor", "doctor --json", "status 127.0.0.1:1", "bench -n 1 --sizes 8"} {
			if test.want == "" && !strings.HasPrefix(args, "doctor") {
				continue
			}
			cmd := command(t, built, strings.Fields(args)...)
			cmd.Env = append(os.Environ(), strings.Split(test.environment, "|")...)
			output, err := cmd.CombinedOutput()
			if (err == nil) != (test.want == "") || strings.Contains(string(output), "hush") || !strings.Contains(string(output), "TUTTI_") {
				t.Errorf("%s with %q gave %v: %s", args, test.environment, err, output)
			}
			if strings.HasPrefix(args, "status") && !strings.Contains(string(output), test.want) {
				t.Errorf("%s with %q gave %s, want %q", args, test.environment, output, test.want)
			}
		}
	}
}

func TestAByteOrderMarkDoesNotGetLostWithItsVariableInAShell(t *testing.T) {
	need.Program(t, "sh")
	t.Setenv("\ufeffTUTTI_TLS", "on\r")
	stdout, _ := invoke(t, 0, script(t, 1, built+" doctor --json")...)
	var got diagnosis
	check(t, json.Unmarshal([]byte(strings.TrimPrefix(stdout, "[0] ")), &got))
	if got.Settings["TUTTI_TLS"] != "on" {
		t.Errorf("the rank has %v", got.Settings)
	}
}
