"""Messages for out-of-memory errors and CUDA failures. CuPy's errors are recognised without importing CuPy."""

from mfc_np.errors import describe_error

CUDA_ALLOCATION_ERRORS = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")
"""CuPy's memory pool raises a `MemoryError`. CUDA and cuBLAS also allocate for themselves, and report these."""


def is_cupy_error(error: BaseException | None) -> bool:
    """Whether `error` is one of the exceptions of the packages `cupy` and `cupy_backends`."""
    return type(error).__module__.split(".")[0] in ("cupy", "cupy_backends")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation on the host or the GPU."""
    return isinstance(error, MemoryError) or (is_cupy_error(error) and str(error).startswith(CUDA_ALLOCATION_ERRORS))


def format_resource_error(error: BaseException) -> str:
    """One line with the cause and the remedy, for a `MemoryError` or an error from CuPy."""
    cause = describe_error(error)
    if not is_cupy_error(error):
        remedy = "close other programs, or use fewer levels, or fewer threads with OMP_NUM_THREADS"
        return f"out of memory ({cause}); {remedy}"
    if is_out_of_memory(error):
        remedy = "stop other programs that use the GPU (nvidia-smi lists them), or use fewer levels, or the CPU"
        return f"the GPU is out of memory ({cause}); {remedy}"
    return f"the GPU failed ({cause}); check the GPU and its driver with nvidia-smi, or use the CPU"
