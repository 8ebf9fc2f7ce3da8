package spawn

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// withTorchrunJob adds to an environment the variables that torchrun gives to all ranks of a job on one host.
// Of two entries with one name, a process gets the later, so these override those of an outer launcher.
func withTorchrunJob(environment []string, ranks int, runID string, storePort int) []string {
	// A replacement must not inherit a rank, and nothing here reads the file in which an outer torchrun collects errors.
	environment = slices.DeleteFunc(environment, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == "RANK" || name == "ROLE_RANK" || name == "TORCHELASTIC_ERROR_FILE"
	})
	size := strconv.Itoa(ranks)
	environment = append(environment,
		"WORLD_SIZE="+size, "LOCAL_WORLD_SIZE="+size, "ROLE_WORLD_SIZE="+size,
		"GROUP_RANK=0", "GROUP_WORLD_SIZE=1", "ROLE_NAME=default",
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT="+strconv.Itoa(storePort), "TORCHELASTIC_USE_AGENT_STORE=True",
		"TORCHELASTIC_RUN_ID="+runID, "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_MAX_RESTARTS=0")

	// PYTHONUNBUFFERED stands for the -u with which torchrun starts Python.
	defaults := []string{"PYTHONUNBUFFERED", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
	if ranks > 1 {
		// Otherwise each rank would start a thread for every core.
		defaults = append(defaults, "OMP_NUM_THREADS")
	}
	for _, name := range defaults {
		if _, set := os.LookupEnv(name); !set {
			environment = append(environment, name+"=1")
		}
	}
	return environment
}

// withTorchrunRank adds the variables that differ from rank to rank.
//
// A replacement gets LOCAL_RANK, by which programs choose their GPU. It gets no RANK, because it has none until it has joined.
// With one, InitFromEnv and init_process_group would wait for a rendezvous that ended long ago.
func withTorchrunRank(environment []string, rank int, replacement bool) []string {
	number := strconv.Itoa(rank)
	environment = append(environment, "LOCAL_RANK="+number)
	if replacement {
		return environment
	}
	return append(environment, "RANK="+number, "ROLE_RANK="+number)
}
