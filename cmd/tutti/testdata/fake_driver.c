// This library stands in for both libcuda and NVML. It has three GPUs, of which NVLink joins the first and the last.
// They are too old for the probe to open, so nothing should ask for a context.
// The function that the variable FAILING names returns an error.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { gpus = 3, unknown_error = 999 };
static const char *addresses[gpus] = {"ABCD:3B:00.0", "ABCD:1A:00.0", "1ABCD:00:00.0"};
static int nvml_users;

static int result(const char *function) { return strcmp(function, getenv("FAILING")) ? 0 : unknown_error; }

int cuInit(unsigned flags) { return result(__func__); }
int cuDevicePrimaryCtxRetain(void **context, int device) { abort(); }

int cuDeviceGetCount(int *count) {
	*count = gpus;
	return 0;
}

int cuDeviceGet(int *device, int ordinal) {
	*device = 100 + ordinal;
	return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
	snprintf(name, size, "Fake %d", device);
	return 0;
}

int cuDeviceGetAttribute(int *value, int which, int device) {
	*value = 1;
	return 0;
}

int cuDeviceGetPCIBusId(char *address, int size, int device) {
	snprintf(address, size, "%s", addresses[device - 100]);
	return result(__func__);
}

int nvmlInit_v2(void) {
	nvml_users += !result(__func__);
	return result(__func__);
}

int nvmlShutdown(void) {
	if (--nvml_users < 0)
		abort();
	return 0;
}

const char *nvmlErrorString(int code) { return "cannot open /home/hush/gpu"; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, uintptr_t *device) {
	for (*device = 0; *device < gpus; ++*device)
		if (nvml_users > 0 && !strcasecmp(address, addresses[*device]))
			return result(__func__);
	return unknown_error;
}

int nvmlDeviceGetP2PStatus(uintptr_t a, uintptr_t b, int capability, int *status) {
	enum { over_nvlink = 2, status_not_supported = 5, error_not_supported = 3 };
	if (a + b == 3)
		return error_not_supported;
	*status = capability != over_nvlink || a + b == 2 ? 0 : status_not_supported;
	return result(__func__);
}
