// Times the fastest AllReduce of floats that two processes can do, by the method of "tutti bench".
// It has no checks and no deadlines, and its ranks are pinned and spin. For each size it tries several ways, and times the best.
// With --shareable its buffers lie in shared memory, so that it can also read the peer's in place.
// Usage: bare SIZE,SIZE,... SECONDS [--shareable]
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

enum { LINE = 128, SLOTS = 4, SMALLEST_PIECE = 16 << 10, LARGEST_PIECE = 256 << 10, LARGE = 8 << 20 };

// A slot's data starts in the cache line of its flag, so that a tiny message takes one cache miss.
struct slot {
	_Alignas(LINE) atomic_long round;
	float beside_flag[14];
	float data[LARGEST_PIECE / sizeof(float)];
};

struct rank {
	struct slot slots[SLOTS];
	pid_t pid;
	float *src, *dst;
};

struct way {
	void (*call)(long piece);
	long piece; // floats
};

static struct rank *self, *peer;
static int rank, shareable;
static long count, rounds;
static float *src, *dst;

static long min(long a, long b) { return a < b ? a : b; }
static long max(long a, long b) { return a > b ? a : b; }

static float *data_of(struct rank *owner, long floats) {
	struct slot *slot = &owner->slots[rounds % SLOTS];
	return floats <= 14 ? slot->beside_flag : slot->data;
}

// Ends a round: publishes this rank's slot, and returns the data of the peer's.
static float *exchange(long floats) {
	atomic_store_explicit(&self->slots[rounds % SLOTS].round, rounds + 1, memory_order_release);
	while (atomic_load_explicit(&peer->slots[rounds % SLOTS].round, memory_order_acquire) != rounds + 1) {}
	float *theirs = data_of(peer, floats);
	rounds++;
	return theirs;
}

static void add(float *to, const float *a, const float *b, long floats) {
#pragma GCC ivdep
	for (long i = 0; i < floats; i++) to[i] = a[i] + b[i];
}

// Is add for a result that nothing reads again. A large one is stored past the cache.
static void add_final(float *to, const float *a, const float *b, long floats) {
	long done = 0;
#ifdef __AVX__
	for (; count * sizeof(float) >= LARGE && done + 8 <= floats; done += 8)
		_mm256_stream_ps(to + done, _mm256_loadu_ps(a + done) + _mm256_loadu_ps(b + done));
#endif
	add(to + done, a + done, b + done, floats - done);
}

// Each rank publishes a piece, and adds the peer's to its own.
static void one_shot(long piece) {
	for (long at = 0; at < count; at += piece) {
		long floats = min(piece, count - at);
		memcpy(data_of(self, floats), src + at, floats * sizeof(float));
		add_final(dst + at, src + at, exchange(floats), floats);
	}
}

// Each rank sums one half of a piece, and copies the sum of the other.
static void two_shot(long piece) {
	for (long at = 0; at < count; at += piece) {
		long half = min(piece, count - at) / 2, own = at + rank * half, other = at + (1 - rank) * half;
		memcpy(data_of(self, half), src + other, half * sizeof(float));
		add(dst + own, src + own, exchange(half), half);
		memcpy(data_of(self, half), dst + own, half * sizeof(float));
		memcpy(dst + other, exchange(half), half * sizeof(float));
	}
}

// Each rank has the kernel copy the peer's source to its destination, and adds its own.
static void single_copy(long piece) {
	exchange(0);
	for (long at = 0; at < count; at += piece) {
		long floats = min(piece, count - at);
		struct iovec to = {dst + at, floats * sizeof(float)}, from = {peer->src + at, floats * sizeof(float)};
		if (process_vm_readv(peer->pid, &to, 1, &from, 1, 0) < 0) usleep(1000); // a way that is refused must lose
		add(dst + at, dst + at, src + at, floats);
	}
	exchange(0);
}

// Each rank reads the peer's source in place, and waits until the peer has read its own.
static void pull(long piece) {
	(void)piece;
	exchange(0);
	add_final(dst, src, peer->src, count);
	exchange(0);
}

// Each rank sums one half of a piece from both sources, and copies the sum of the other from the peer's destination.
static void pull_halves(long piece) {
	exchange(0);
	for (long at = 0; at < count; at += 2 * piece) {
		long half = min(2 * piece, count - at) / 2, own = at + rank * half, other = at + (1 - rank) * half;
		add(dst + own, src + own, peer->src + own, half);
		exchange(0);
		memcpy(dst + other, peer->dst + other, half * sizeof(float));
	}
	exchange(0);
}

// Returns the greater of the two ranks' values.
static double greater(double own) {
	memcpy(data_of(self, 2), &own, sizeof own);
	double theirs;
	memcpy(&theirs, exchange(2), sizeof theirs);
	return own > theirs ? own : theirs;
}

static double now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

// Returns the seconds that the slower rank takes for a call, over a batch of about that duration.
static double time_way(struct way way, double duration) {
	long calls = 1;
	for (int warm = 0;; ) {
		exchange(0);
		double began = now();
		for (long i = 0; i < calls; i++) way.call(way.piece);
		double seconds = greater(now() - began);
		if (warm) return seconds / calls;
		warm = seconds >= duration / 4 || calls >= 1 << 30;
		calls = warm ? duration / seconds * calls + 1 : 2 * calls;
	}
}

static struct way fastest_way(double duration) {
	void (*calls[])(long) = {one_shot, shareable ? pull : single_copy, shareable ? pull_halves : two_shot};
	struct way best = {one_shot, count};
	double least = 1e9;
	for (int i = 0; i < (count % 2 ? 2 : 3); i++) {
		for (long bytes = SMALLEST_PIECE; bytes <= LARGEST_PIECE; bytes *= 4) {
			struct way way = {calls[i], bytes / sizeof(float)};
			double seconds = time_way(way, duration / 10);
			if (seconds < least) least = seconds, best = way;
			if (way.piece >= count || way.call == pull) break;
		}
	}
	return best;
}

// Returns the memory of one buffer. Both ranks have it at the same address, since they fork later.
static float *allocate(long size) {
	float *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, (shareable ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED) exit(1);
	return memory;
}

static void measure(long size, double duration) {
	count = size < (long)sizeof(float) ? 1 : size / sizeof(float);
	for (long i = 0; i < count; i++) src[i] = 1 + rank;
	struct way way = fastest_way(duration);
	memset(dst, 0, count * sizeof(float));
	double seconds = time_way(way, duration), wrong = 0;
	for (long i = 0; i < count; i++) wrong += dst[i] != 3;
	wrong = greater(wrong);
	if (rank == 0) printf("{\"bytes\":%ld,\"microseconds\":%f,\"wrong\":%.0f}", count * (long)sizeof(float), seconds * 1e6, wrong);
}

// Binds this rank to one of the allowed CPUs.
static void pin(void) {
	cpu_set_t allowed, one;
	sched_getaffinity(0, sizeof allowed, &allowed);
	CPU_ZERO(&one);
	for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof one, &one);
}

int main(int argc, char **argv) {
	shareable = argc == 4 && strcmp(argv[3], "--shareable") == 0;
	struct rank *ranks = mmap(NULL, 2 * sizeof *ranks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (argc != 3 + shareable || ranks == MAP_FAILED) {
		fprintf(stderr, "usage: %s SIZE,SIZE,... SECONDS [--shareable]\n", argv[0]);
		return 2;
	}
	long largest = sizeof(float);
	for (char *next = argv[1]; next; next = strchr(next + 1, ',')) largest = max(largest, atol(next + (*next == ',')));
	for (int i = 0; i < 2; i++) ranks[i].src = allocate(largest), ranks[i].dst = allocate(largest);
	pid_t child = fork();
	if (child < 0) return 1;
	rank = child == 0;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	self = &ranks[rank], peer = &ranks[1 - rank];
	self->pid = getpid();
	src = self->src, dst = self->dst;
	pin();
	if (rank == 0) printf("{\"results\":[");
	for (char *next = argv[1];; next++) {
		measure(strtol(next, &next, 10), atof(argv[2]));
		if (*next != ',') break;
		if (rank == 0) printf(",");
	}
	if (rank == 0) printf("]}\n");
	return rank == 0 && wait(NULL) < 0;
}
