// Times an MPI job from the SIGKILL of its last rank to the next correct sum, on the slowest survivor.
// Usage: ulfm FILE, where the victim leaves the time of its death.
#include <fcntl.h>
#include <mpi.h>
#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static long now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000L + t.tv_nsec;
}

static int sum(MPI_Comm comm) {
	int one = 1, total = 0;
	return MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS ? total : -1;
}

int main(int argc, char **argv) {
	int rank, ranks, file = argc == 2 ? open(argv[1], O_RDWR | O_CREAT, 0600) : -1;
	if (file < 0) return 2;
	MPI_Init(NULL, NULL);
	MPI_Comm comm, repaired;
	MPI_Comm_dup(MPI_COMM_WORLD, &comm);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
	MPI_Comm_rank(comm, &rank);
	MPI_Comm_size(comm, &ranks);

	long killed, ready;
	for (int call = 0; sum(comm) == ranks; call++) {
		if (call == 1000 && rank == ranks - 1) {
			killed = now();
			if (pwrite(file, &killed, sizeof killed, 0) < 0) return 1;
			raise(SIGKILL);
		}
	}
	MPIX_Comm_revoke(comm);
	MPIX_Comm_shrink(comm, &repaired);
	int wrong = sum(repaired) != ranks - 1;
	ready = now();

	MPI_Allreduce(MPI_IN_PLACE, &ready, 1, MPI_LONG, MPI_MAX, repaired);
	if (pread(file, &killed, sizeof killed, 0) < 0) return 1;
	if (rank == 0) printf("{\"results\":[{\"bytes\":4,\"microseconds\":%f,\"wrong\":%d}]}\n", (ready - killed) / 1e3, wrong);
	fflush(stdout);
	return MPI_Finalize();
}
