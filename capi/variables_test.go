//go:build cgo

package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestNCCLCommID(t *testing.T) {
	install(t)
	playAll(t, compile(t, "cc", []string{"testdata/variables/comm_id.c"}, harness, ownFlags()))
}

// reporter returns a command that makes communicators, and prints its warnings and the variables that follow it.
func reporter(t *testing.T) []string {
	install(t)
	return []string{"sh", "-c", `exec "$@" 2>&1`, "sh", compile(t, "cc", []string{"testdata/variables/program/report.c"}, ownFlags())}
}

func TestVariablesThatAreNotHonouredGetOneWarning(t *testing.T) {
	report := reporter(t)
	for variables, want := range map[string][]string{
		"NCCL_SHM_DISABLE=1":                       {"name=NCCL_SHM_DISABLE see=TUTTI_TRANSPORT"},
		"NCCL_P2P_LEVEL=NVL NCCL_IBVERBS_LIB=x":    {"name=NCCL_P2P_LEVEL see=TUTTI_CUDA_IPC", "name=NCCL_IBVERBS_LIB"},
		"NCCL_IB_PKEY_VALUE=0x8001":                {"name=NCCL_IB_PKEY_VALUE see=TUTTI_RDMA_PKEY_INDEX"},
		"NCCL_IB_TC=106 NCCL_IB_FIFO_TC=0":         {"name=NCCL_IB_FIFO_TC see=TUTTI_RDMA_TRAFFIC_CLASS"},
		"NCCL_IB_TC=106 NCCL_IB_FIFO_TC=0x6a":      nil,
		"NCCL_IB_SL=3 NCCL_IB_RETRY_CNT=13":        nil,
		"NCCL_LAUNCH_ORDER_IMPLICIT=True":          {"name=NCCL_LAUNCH_ORDER_IMPLICIT"},
		"NCCL_SHM_DISABLE=1 TUTTI_LOG=off":         nil,
		"NCCL_SHM_DISABLE=1 TUTTI_TRANSPORT=tcp":   nil,
		"NCCL_IB_FIFO_TC=106 NCCL_IB_DISABLE=1":    nil,
		"NCCL_P2P_LEVEL=NVL NCCL_P2P_DISABLE=1":    nil,
		"NCCL_NET=Socket NCCL_P2P_LEVEL=LOC":       nil,
		`NCCL_SHM_DISABLE="false" NCCL_IB_SL=0x0`:  nil,
		"NCCL_NET_PLUGIN=None NCCL_SOCKET_FAMILY=": nil,
		// Frameworks and cloud images set such as these.
		"NCCL_CUMEM_ENABLE=0 NCCL_NVLS_ENABLE=0 NCCL_ASYNC_ERROR_HANDLING=1 NCCL_VERSION=2.27.3 NCCL_ALGO=Ring NCCL_PROTO=Simple": nil,
		"NCCL_TOPO_FILE=topo.xml NCCL_IB_PCI_RELAXED_ORDERING=1 NCCL_NET_GDR_LEVEL=PIX NCCL_IB_TIMEOUT=22 NCCL_BUFFSIZE=8388608":  nil,
	} {
		output := run(t, append(strings.Fields(variables), report...)...)
		if got := matches(`WARN tutti: ignoring a variable .* (name=.*)`, output); !slices.Equal(got, want) || strings.Count(output, "\n") != len(want) {
			t.Errorf("%s gives:\n%swant %q", variables, output, want)
		}
	}
}

func TestARendezvousWithoutASecretGetsOneWarning(t *testing.T) {
	report := reporter(t)
	need.Namespaces(t)
	need.Program(t, "ip")
	for secret, want := range map[string]int{"": 1, "a secret": 0} {
		output := run(t, append([]string{"NCCL_COMM_ID=127.0.0.1:29500", "TUTTI_SECRET=" + secret, "unshare", "--net", "sh", "-c", network, "sh"}, report...)...)
		if strings.Count(output, "NCCL_COMM_ID has no secret") != want || strings.Count(output, "\n") != want {
			t.Errorf("the secret %q gives:\n%s", secret, output)
		}
	}
}

func writeFile(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestConfFilesComeAfterTheEnvironmentInOrder(t *testing.T) {
	home := filepath.Dir(writeFile(t, ".nccl.conf", "NCCL_A=home\nNCCL_B=home\nNCCL_B=again\nNCCL_C=home\n"))
	named := writeFile(t, "named", "NCCL_A=named\nNCCL_B=named\n")
	system := writeFile(t, "nccl.conf", "NCCL_A=system\nNCCL_C=system\nNCCL_D=system\n")
	for file, want := range map[string]string{
		"":    "NCCL_A= NCCL_B=home NCCL_C=home NCCL_D=system",
		named: "NCCL_A= NCCL_B=named NCCL_C=system NCCL_D=system",
	} {
		if got := strings.Join(withVariables([]string{"NCCL_A="}, readConfFiles(file, home, system)), " "); got != want {
			t.Errorf("with NCCL_CONF_FILE=%s, got %s", file, got)
		}
	}
}

func TestAConfFileLeavesTheEnvironmentAlone(t *testing.T) {
	conf := writeFile(t, "conf", "NCCL_SOME_NAME=1\n")
	if got := run(t, slices.Concat([]string{"NCCL_CONF_FILE=" + conf}, reporter(t), []string{"NCCL_SOME_NAME"})...); got != "NCCL_SOME_NAME=\n" {
		t.Errorf("got %q", got)
	}
}

func TestAConfFileIsHonouredOrItsFaultIsNamed(t *testing.T) {
	// An empty variable would win over the file, and TestMain may have set these.
	report := append([]string{"env", "-u", "TUTTI_IFACE", "-u", "NCCL_SOCKET_IFNAME", "-u", "NCCL_SHM_DISABLE"}, reporter(t)...)
	const loopback = "NCCL_SOCKET_IFNAME=lo\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(loopback + "NCCL_SHM_DISABLE=1\r\n")
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		writeFile(t, "conf", "NCCL_SOCKET_IFNAME==absent\n"):                `NCCL_SOCKET_IFNAME is "=absent", which leaves none`,
		writeFile(t, "conf", loopback+"NCCL_P2P_DISABLE=$OFF"):              "not a whole number name=NCCL_P2P_DISABLE",
		writeFile(t, "conf", "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==absent"): "NCCL WARN ncclGetUniqueId",
		writeFile(t, "conf", loopback+"NCCL_NET_GDR_LEVEL=PBH"):             "LOC, PXB or SYS name=NCCL_NET_GDR_LEVEL",
		writeFile(t, "conf", loopback+"NCCL_IB_PKEY=0x8001"):                `NCCL_IB_PKEY is "0x8001": want the index`,
		writeFile(t, "conf", utf16):                                         "name=NCCL_SHM_DISABLE",
		writeFile(t, "conf", loopback+"\nNCCL_IB_DISABLE 1"):                "lines=[3]",
	} {
		if got := run(t, append([]string{"NCCL_CONF_FILE=" + path}, report...)...); strings.Count(got, want) != 1 {
			t.Errorf("got %q, want %q once", got, want)
		}
	}
	absent := filepath.Join(t.TempDir(), "absent")
	if got := run(t, append([]string{"NCCL_CONF_FILE=" + absent}, reporter(t)...)...); !strings.Contains(got, "cannot be read file="+absent) {
		t.Errorf("got %q", got)
	}
}

func TestConfFilesAreReadAsPeopleTypeThem(t *testing.T) {
	want := []variable{{"NCCL_IB_HCA", "=mlx5_0:1,mlx5_1"}, {"TUTTI_JOB", "a#b"}}
	for _, text := range []string{
		"NCCL_IB_HCA==mlx5_0:1,mlx5_1\nTUTTI_JOB=a#b",
		"\ufeff# routing\r\n\r\nNCCL_IB_HCA==mlx5_0:1,mlx5_1\r\nFI_PROVIDER=efa\r\nTUTTI_JOB=a#b\r\n",
		"  nccl_ib_hca = =mlx5_0:1,mlx5_1  # two rails\r\t# NCCL_IB_DISABLE=1\rTUTTI_JOB\u00a0=\ta#b\r",
		"export NCCL_IB_HCA=\"=mlx5_0:1,mlx5_1\" # two rails\nexport TUTTI_JOB='a#b'\n",
	} {
		if got, unclear := parseConf(text); !slices.Equal(got, want) || unclear != nil {
			t.Errorf("%q gives %q, and cannot read lines %v", text, got, unclear)
		}
	}
}
