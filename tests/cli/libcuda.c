/* A stand-in for the driver's few calls that the doctor makes. The compiler holds it to cuda.h. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

static int setting(const char *name) { return atoi(getenv(name)); }

CUresult cuInit(unsigned flags) { return setting("DRIVER_STATUS"); }
CUresult cuDriverGetVersion(int *version) { return *version = setting("DRIVER_VERSION"), 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = 10 + index, 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "out of order", 0; }

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    return *bytes = (size_t)device << 33, 0;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    return snprintf(name, length, "Card\n\033[2J%d", device), 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    int capability = device == 10 ? 90 : setting("SECOND_CAPABILITY");
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
    else return CUDA_ERROR_INVALID_VALUE;
    return 0;
}
