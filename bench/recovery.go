package main

import (
	"fmt"
	"path/filepath"

	"slices"
	"strings"
)

// twoHosts stands in a work's place for a transport. It puts half of the ranks in each of two network namespaces.
const twoHosts = "hosts"

// recoveryBetweenHosts kills a rank of the second host. Both contenders use shared memory within a host, and TCP between the two.
func recoveryBetweenHosts(w work, hosts *cluster) []contender {
	agent, _ := filepath.Abs("peers/second-host.sh") // the working directory exists
	flags := fmt.Sprintf("--allow-run-as-root --with-ft ulfm --mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include %s "+
		"--bind-to none --prtemca plm_ssh_agent %s --prefix %s -n %d --host %s:%d,%s:%d",
		hostDevice, agent, cached("openmpi"), w.Ranks, hostAddress(0), w.Ranks/2, hostAddress(1), w.Ranks/2)
	if w.oversubscribed() {
		flags += " --mca mpi_yield_when_idle 1"
	}
	ours := hosts.launch(w.Ranks/2, cached("recovery"), "recover", cached("killed-at"))
	mpirun := within(hosts.hosts[0], cached("openmpi/bin/mpirun"))
	theirs := slices.Concat(mpirun, strings.Fields(flags), []string{cached("ulfm"), cached("killed-at")})
	return []contender{
		{us, nil, slices.Insert(ours, 2, "--elastic")},
		{"Open MPI ULFM", []string{"SECOND_HOST=" + hosts.hosts[1]}, theirs},
	}
}
