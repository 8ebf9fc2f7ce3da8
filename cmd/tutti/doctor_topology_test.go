package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

func TestDoctorShowsDistancesAndEachGPUsNearestAdapter(t *testing.T) {
	s := topotest.DGX(t)
	s.Write("../class/net/eno1", "operstate", "down")
	var text strings.Builder
	reportTopology(topo.ReadHardware(s.Root, []topo.GPU{s.GPUs[5], s.GPUs[0]})).print(&text)
	const want = `Topology
  device  GPU0  GPU1  PCI address   NUMA  PCIe link    details
  GPU0    X     NVL   0000:59:00.0  1     32 GT/s x16  Made-up GPU; nearest adapter: mlx5_5
  GPU1    NVL   X     0000:15:00.0  0     32 GT/s x16  Made-up GPU; nearest adapter: mlx5_0
  mlx5_0  SYS   PIX   0000:16:00.0  0     32 GT/s x16  RDMA, 400 Gbit/s, ib0
  mlx5_1  SYS   PXB   0000:1a:00.0  0     32 GT/s x16  RDMA, 400 Gbit/s, ib1
  eno1    SYS   PHB   0000:1f:00.0  0     32 GT/s x16  no RDMA, down
  mlx5_2  SYS   NODE  0000:36:00.0  0     32 GT/s x16  RDMA, 400 Gbit/s, ib2
  mlx5_3  SYS   NODE  0000:3a:00.0  0     32 GT/s x16  RDMA, 400 Gbit/s, ib3
  mlx5_4  PXB   SYS   0000:56:00.0  1     32 GT/s x16  RDMA, 400 Gbit/s, ib4
  mlx5_5  PIX   SYS   0000:5a:00.0  1     32 GT/s x16  RDMA, 400 Gbit/s, ib5
  mlx5_6  NODE  SYS   0000:76:00.0  1     32 GT/s x16  RDMA, 400 Gbit/s, ib6
  mlx5_7  NODE  SYS   0000:7a:00.0  1     32 GT/s x16  RDMA, 400 Gbit/s, ib7
  NVL  = over NVLink
  PIX  = through at most one PCIe switch
  PXB  = through several PCIe switches
  PHB  = through a CPU's PCIe host bridge
  NODE = between the host bridges of one NUMA node
  SYS  = between NUMA nodes, which is the slowest path
  GPUs of this machine that CUDA does not show to this process: 6
`
	if text.String() != want {
		t.Errorf("got\n%s", &text)
	}
}

func TestTheTopologyKeepsItsJSONKeys(t *testing.T) {
	s := topotest.New(t)
	wantJSON := func(want string) {
		t.Helper()
		got, err := json.Marshal(reportTopology(s.Read()))
		if err != nil || string(got) != want {
			t.Errorf("got %s, %v", got, err)
		}
	}
	wantJSON(`{"gpus":[],"hidden_gpus":0,"adapters":[]}`)
	s.GPU("pci0000:00/0000:00:01.0", -1)
	s.RDMA("pci0000:00/0000:00:02.0", -1, "mlx5_0", 200)
	s.Interface("pci0000:00/0000:00:02.0", "ib0", -1)
	wantJSON(`{"gpus":[{"name":"GPU0","pci_address":"0000:00:01.0","numa_node":-1,"pcie_gt_per_s":32,"pcie_width":16,` +
		`"gpu_distances":["X"],"model":"Made-up GPU","nearest_adapter":"mlx5_0"}],"hidden_gpus":0,` +
		`"adapters":[{"name":"mlx5_0","pci_address":"0000:00:02.0","numa_node":-1,"pcie_gt_per_s":32,"pcie_width":16,` +
		`"gpu_distances":["PHB"],"rdma":true,"interfaces":["ib0"],"up":true,"gbit_per_s":200}]}`)
}

// installFakeDriver makes commands load testdata/fake_driver.c as libcuda and as NVML, and returns the path of the latter.
// Each entry point that package cuda declares and the fake lacks returns an error.
func installFakeDriver(t *testing.T) (nvml string) {
	need.Program(t, "cc")
	sources, err := filepath.Glob("../../cuda/*.go")
	check(t, err)
	var others []byte
	for _, source := range sources {
		text, err := os.ReadFile(source)
		check(t, err)
		for _, name := range regexp.MustCompile(`declare\("(\w+)"\)`).FindAllSubmatch(text, -1) {
			others = fmt.Appendf(others, "__attribute__((weak)) int %s(void) { return 999; }\n", name[1])
		}
	}
	dir := t.TempDir()
	libcuda, nvml := filepath.Join(dir, "libcuda.so.1"), filepath.Join(dir, "libnvidia-ml.so.1")
	check(t, os.WriteFile(filepath.Join(dir, "others.c"), others, 0o644))
	cc := command(t, "cc", "-shared", "-fPIC", "-o", libcuda, "testdata/fake_driver.c", filepath.Join(dir, "others.c"))
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	check(t, os.Symlink(libcuda, nvml))
	t.Setenv("LD_LIBRARY_PATH", dir)
	return nvml
}

func TestDoctorShowsWhatTheDriverCanTell(t *testing.T) {
	nvml := installFakeDriver(t)
	wantGPUs := func(failing, want, detail string) {
		t.Helper()
		t.Setenv("FAILING", failing)
		text, _ := invoke(t, 0, "doctor")
		encoded, _ := invoke(t, 0, "doctor", "--json")
		var d diagnosis
		check(t, json.Unmarshal([]byte(encoded), &d))
		var got string
		for _, gpu := range d.Topology.GPUs {
			got += fmt.Sprintf("%s at %s %v; ", gpu.Model, gpu.Address, gpu.Distances)
		}
		explained := strings.Contains(d.Topology.Detail, detail) && (d.Topology.Detail == "") == (detail == "")
		if got != want || !explained || !strings.Contains(text, d.Topology.Detail) || strings.Contains(text+encoded, "hush") {
			t.Errorf("with %q failing, got %s\n%s", failing, got, text)
		}
	}
	const linked = "Fake 100 at abcd:3b:00.0 [X ? NVL]; Fake 101 at abcd:1a:00.0 [? X ?]; Fake 102 at 1abcd:00:00.0 [NVL ? X]; "
	unlinked := strings.ReplaceAll(linked, "NVL", "?")
	wantGPUs("", linked, "")
	wantGPUs("cuInit", "", "")
	wantGPUs("cuDeviceGetPCIBusId", "", "the PCI address of GPU 0 is unknown")
	for _, function := range []string{"nvmlInit_v2", "nvmlDeviceGetHandleByPciBusId_v2", "nvmlDeviceGetP2PStatus"} {
		wantGPUs(function, unlinked, "NVML: cannot open <path> (999)")
	}
	check(t, os.Remove(nvml))
	check(t, os.WriteFile(nvml, nil, 0o644)) // an empty file cannot be loaded, and hides any real NVML
	wantGPUs("", unlinked, "NVLink is unknown")
}
