// Times an MPI collective on floats, by the method of "tutti bench".
// Usage: mpi COLLECTIVE SIZE,SIZE,... SECONDS [--rewrite]
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum kind { ALLREDUCE, REDUCE, REDUCESCATTER, BROADCAST, ALLGATHER, ALLTOALL, SENDRECV, KINDS };
static const char *names[] = {"allreduce", "reduce", "reducescatter", "broadcast", "allgather", "alltoall", "sendrecv"};

#define WORLD MPI_COMM_WORLD

static enum kind kind;
static int rank, ranks, count;
static float *dst, *src, *original; // with --rewrite, src is copied from original before each call
static size_t src_bytes;
static int rewrites;

static void call(int root) {
	switch (kind) {
	case ALLREDUCE: MPI_Allreduce(src, dst, count, MPI_FLOAT, MPI_SUM, WORLD); break;
	case REDUCE: MPI_Reduce(src, dst, count, MPI_FLOAT, MPI_SUM, root, WORLD); break;
	case REDUCESCATTER: MPI_Reduce_scatter_block(src, dst, count, MPI_FLOAT, MPI_SUM, WORLD); break;
	case BROADCAST: MPI_Bcast(rank == root ? src : dst, count, MPI_FLOAT, root, WORLD); break;
	case ALLGATHER: MPI_Allgather(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, WORLD); break;
	case ALLTOALL: MPI_Alltoall(src, count, MPI_FLOAT, dst, count, MPI_FLOAT, WORLD); break;
	default:
		MPI_Sendrecv(src, count, MPI_FLOAT, (rank + 1) % ranks, 0,
		             dst, count, MPI_FLOAT, (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
	}
}

// Returns the seconds that the slowest rank takes.
static double time_calls(long calls, int only_rewrites) {
	MPI_Barrier(WORLD);
	double began = MPI_Wtime();
	for (long i = 0; i < calls; i++) {
		if (rewrites) memcpy(src, original, src_bytes);
		if (!only_rewrites) call(i % ranks);
	}
	double seconds = MPI_Wtime() - began;
	MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
	return seconds;
}

// Every input is 1, so each result is 1 or the number of ranks.
static long count_wrong(long length, long calls) {
	float want = kind <= REDUCESCATTER ? ranks : 1;
	int untouched = (kind == REDUCE && rank >= calls) || (kind == BROADCAST && ranks == 1);
	long wrong = 0;
	for (long i = 0; i < length && !untouched; i++) wrong += dst[i] != want;
	MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, WORLD);
	return wrong;
}

static void measure(long size, double duration) {
	long dst_blocks = kind == ALLGATHER || kind == ALLTOALL ? ranks : 1;
	long src_blocks = kind == REDUCESCATTER || kind == ALLTOALL ? ranks : 1;
	long blocks = dst_blocks > src_blocks ? dst_blocks : src_blocks;
	count = size / sizeof(float) / blocks;
	if (count == 0 && size > 0) count = 1;
	if (posix_memalign((void **)&dst, 4096, dst_blocks * count * sizeof(float)) ||
	    posix_memalign((void **)&src, 4096, src_blocks * count * sizeof(float)))
		MPI_Abort(WORLD, 1);
	for (long i = 0; i < src_blocks * count; i++) src[i] = 1;
	src_bytes = src_blocks * count * sizeof(float);
	if (rewrites) original = memcpy(malloc(src_bytes), src, src_bytes);

	long calls = 1;
	double seconds = 0;
	while (seconds < duration / 4 && calls < 1 << 30) seconds = time_calls(calls *= 2, 0);
	calls = duration / seconds * calls;
	if (calls < 3) calls = 3;
	memset(dst, 0, dst_blocks * count * sizeof(float));
	seconds = time_calls(calls, 0);
	if (rewrites) seconds -= time_calls(calls, 1);
	long wrong = count_wrong(dst_blocks * count, calls);
	if (rank == 0)
		printf("{\"bytes\":%ld,\"microseconds\":%f,\"wrong\":%ld}", blocks * count * (long)sizeof(float), seconds / calls * 1e6, wrong);
	free(dst);
	free(src);
	free(original);
}

int main(int argc, char **argv) {
	rewrites = argc == 5 && strcmp(argv[4], "--rewrite") == 0;
	while (argc >= 4 && kind < KINDS && strcmp(names[kind], argv[1])) kind++;
	if (argc != 4 + rewrites || kind == KINDS) {
		fprintf(stderr, "usage: %s COLLECTIVE SIZE,SIZE,... SECONDS [--rewrite]\n", argv[0]);
		return 2;
	}
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	if (rank == 0) printf("{\"results\":[");
	for (char *next = argv[2];; next++) {
		measure(strtol(next, &next, 10), atof(argv[3]));
		if (*next != ',') break;
		if (rank == 0) printf(",");
	}
	if (rank == 0) printf("]}\n");
	return MPI_Finalize();
}
