// Takes the place of Horovod's xla_mpi_ops.cc, which no longer compiles against TensorFlow and
// which only HOROVOD_ENABLE_XLA_OPS needs.
//
// Horovod orders its work after TensorFlow's by events on the op's own stream. It declares the
// function that gives that stream's handle, and TensorFlow no longer defines it. CudaStream returns
// the same handle from platform_specific_handle(): see xla/stream_executor/cuda/cuda_stream.h.

#if HAVE_CUDA
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "xla/stream_executor/stream.h"

namespace stream_executor::gpu {

cudaStream_t AsGpuStreamValue(Stream* stream) {
  void* handle = stream->platform_specific_handle().stream;
  // A null handle means CUDA's default stream, which does not wait for TensorFlow's.
  if (handle == nullptr) {
    std::fputs("Horovod: TensorFlow's stream has no CUDA handle.\n", stderr);
    std::abort();
  }
  return static_cast<cudaStream_t>(handle);
}

}  // namespace stream_executor::gpu
#endif
