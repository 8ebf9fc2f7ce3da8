// Prints the time from LAUNCHED_AT, in Unix nanoseconds, to the end of the slowest rank's first MPI_Allreduce.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(void) {
	MPI_Init(NULL, NULL);
	float data[] = {1, 1};
	MPI_Allreduce(MPI_IN_PLACE, data, 2, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);

	const char *launched = getenv("LAUNCHED_AT");
	if (!launched) return MPI_Abort(MPI_COMM_WORLD, 2);
	double microseconds = (now.tv_sec * 1000000000LL + now.tv_nsec - atoll(launched)) / 1e3;
	MPI_Allreduce(MPI_IN_PLACE, &microseconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	int rank, ranks;
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (rank == 0) printf("{\"results\":[{\"bytes\":8,\"microseconds\":%f,\"wrong\":%d}]}\n", microseconds, data[0] != ranks);
	return MPI_Finalize();
}
