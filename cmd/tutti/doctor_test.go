package main

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"
)

func TestDoctorSaysWhyATransportIsNotUsed(t *testing.T) {
	t.Setenv("TUTTI_TRANSPORT", "shm,rdma")
	t.Setenv("TUTTI_RDMA_DEVICES", "no-such-device")
	text, _ := invoke(t, 0, "doctor")
	encoded, _ := invoke(t, 0, "doctor", "--json")
	var got diagnosis
	check(t, json.Unmarshal([]byte(encoded), &got))
	for i, usable := range []bool{true, false, false} {
		if f := got.Transports[i]; f.Usable != usable || (f.Remedy == "") != usable || !strings.Contains(text, f.Details[0]) || !strings.Contains(text, f.Remedy) {
			t.Errorf("got %+v and %q", f, text)
		}
	}
}

func TestDoctorIsSafeToPaste(t *testing.T) {
	t.Setenv("TUTTI_SECRET", "two hush-words")
	t.Setenv("TUTTI_HOST_ID", "/home/hush/host")
	t.Setenv("TUTTI_IFACE", "lo,/hush/eth")
	for _, args := range [][]string{{"doctor"}, {"doctor", "--json"}} {
		if text, _ := invoke(t, 0, args...); strings.Contains(text, "hush") || !strings.Contains(text, "<redacted>") || !strings.Contains(text, "<path>") {
			t.Errorf("got %s", text)
		}
	}
}

func gpuVerdict(t *testing.T, encoded []byte) (backend, reason string) {
	var got struct {
		CUDA struct {
			Backend  string `json:"selected_backend"`
			Fallback struct{ Reason string }
			Remedy   string
		}
	}
	check(t, json.Unmarshal(encoded, &got))
	if got.CUDA.Remedy == "" {
		t.Errorf("%s has no remedy", encoded)
	}
	return got.CUDA.Backend, got.CUDA.Fallback.Reason
}

func TestWithoutAGPUDoctorAndBenchSayWhy(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	encoded, complaint := invoke(t, 1, "doctor", "--json", "--require-gpu")
	backend, reason := gpuVerdict(t, []byte(encoded))
	if backend != "cpu" || reason != "driver_runtime_failure" && reason != "device_unavailable" || !strings.Contains(complaint, reason) {
		t.Errorf("got %s%s", encoded, complaint)
	}
	_, complaint = invoke(t, 1, "bench", "--device", "cuda")
	if !strings.Contains(complaint, reason) {
		t.Errorf("got %s", complaint)
	}
}

func TestTheTagNocudaLeavesCUDAOut(t *testing.T) {
	if testing.Short() {
		return
	}
	without := filepath.Join(t.TempDir(), "tutti")
	check(t, command(t, "go", "build", "-buildvcs=false", "-tags=nocuda", "-o", without, ".").Run())
	encoded, err := command(t, without, "doctor", "--json").Output()
	check(t, err)
	if backend, reason := gpuVerdict(t, encoded); backend != "cpu" || reason != "cuda_feature_not_built" {
		t.Errorf("got %s", encoded)
	}
}
