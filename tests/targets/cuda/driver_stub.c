/* Stands in for libcuda. It is compiled against NVIDIA's own header, which fixes the names, types and layouts. */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

static __thread CUcontext current;
static int shared_limit;
int64_t seen[16];

CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = 100 + ordinal; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)(device * (1LL << 32)); return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = error == CUDA_ERROR_INVALID_IMAGE ? "bad image" : "other"; return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)(7LL << 32);
    return !current ? CUDA_ERROR_INVALID_CONTEXT : memcmp(image, "\177ELF\0x", 6) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)((int64_t)module + 1);
    return strcmp(name, "kernel0") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) shared_limit = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    if (extra || c->numAttrs || c->sharedMemBytes > shared_limit) return CUDA_ERROR_INVALID_VALUE;
    int64_t fields[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, (int64_t)c->hStream, (int64_t)function, (int64_t)current};
    memcpy(seen, fields, sizeof fields);
    for (int at = 0; at < 6; at++) seen[10 + at] = *(int64_t *)parameters[at];
    return CUDA_SUCCESS;
}
