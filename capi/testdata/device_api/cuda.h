// All that NVIDIA's nccl_device/host.h needs of cuda.h.
#pragma once
typedef int CUmemLocationType;
