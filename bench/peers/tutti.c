// Times AllReduce through the C library, by the method of "tutti bench".
// Usage, under "tutti run": tutti SIZE,SIZE,... SECONDS
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <tutti.h>

static ncclComm_t comm;
static int rank, ranks;

static void must(ncclResult_t result) {
	if (result != ncclSuccess) fprintf(stderr, "%s\n", ncclGetLastError(NULL)), exit(1);
}

static double now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

// Returns the seconds that the slowest rank takes.
static double time_calls(float *dst, const float *src, long count, long calls) {
	must(tuttiBarrier(comm));
	double began = now();
	for (long i = 0; i < calls; i++) must(ncclAllReduce(src, dst, count, ncclFloat, ncclSum, comm, NULL));
	double seconds = now() - began;
	must(ncclAllReduce(&seconds, &seconds, 1, ncclDouble, ncclMax, comm, NULL));
	return seconds;
}

static void measure(long size, double duration) {
	long count = size / sizeof(float), calls = 1, wrong = 0;
	float *dst = calloc(1, size), *src = malloc(size);
	for (long i = 0; i < count; i++) src[i] = 1;
	double seconds = 0;
	while (seconds < duration / 4 && calls < 1 << 30) seconds = time_calls(dst, src, count, calls *= 2);
	calls = 3 + duration / seconds * calls;
	seconds = time_calls(dst, src, count, calls);
	for (long i = 0; i < count; i++) wrong += dst[i] != ranks;
	if (rank == 0) printf("{\"bytes\":%ld,\"microseconds\":%f,\"wrong\":%ld}", size, seconds / calls * 1e6, wrong);
	free(dst);
	free(src);
}

int main(int argc, char **argv) {
	if (argc != 3) return 2;
	must(tuttiCommInitFromEnv(&comm, NULL));
	must(ncclCommUserRank(comm, &rank));
	must(ncclCommCount(comm, &ranks));
	if (rank == 0) printf("{\"results\":[");
	for (char *next = argv[1];; next++) {
		measure(strtol(next, &next, 10), atof(argv[2]));
		if (*next != ',') break;
		if (rank == 0) printf(",");
	}
	if (rank == 0) printf("]}\n");
	return ncclCommDestroy(comm);
}
