"""A strict stand-in for pycuda's driver, for machines without a GPU.

Source must compile with NVRTC. It then runs on the CPU through cuda_fibers.h, in both thread
orders, which must agree. That shows a missing barrier, but nothing of a real device's timing.
"""

import atexit
import ctypes
import functools
import re
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kernelgen.runtime import cuda_driver

# Unlike g++, gcc spends no time on linking the C++ library.
COMPILER = ("gcc", "-std=c++17", "-w", "-fPIC", "-fno-exceptions", "-pipe")
HEADER = Path(__file__).with_name("cuda_fibers.h")
LIMITS = {
    "MAX_THREADS_PER_BLOCK": 1024, "MAX_SHARED_MEMORY_PER_BLOCK": 49152,
    "MAX_BLOCK_DIM_X": 1024, "MAX_BLOCK_DIM_Y": 1024, "MAX_BLOCK_DIM_Z": 64,
}  # fmt: skip
TRAMPOLINE = """
extern "C" int run_{0}(const char *arguments, size_t size, const unsigned *grid, const unsigned *block, bool backwards)
{{ return kg_fibers::launch({0}, arguments, size, grid, block, backwards); }}
"""

contexts = []
blocks = weakref.WeakSet()
stream_orders = []


class Block:
    def __init__(self, size):
        assert contexts, "no context is current"
        self.bytes = np.full(size, 0xAB, np.uint8)
        blocks.add(self)

    def __int__(self):
        return self.bytes.ctypes.data


class ForeignArray:
    """Another library's array: a view of a block."""

    def __init__(self, values, view=..., **interface):
        contexts.append(None)
        self.block = Block(values.nbytes)
        contexts.pop()
        whole = self.block.bytes.view(values.dtype).reshape(values.shape)
        whole[...] = values
        self.values = whole[view]
        self.__cuda_array_interface__ = {**self.values.__array_interface__, "stream": None, **interface}


def memory(address, size):
    assert contexts, "no context is current"
    assert type(address) is int
    (block,) = (block for block in blocks if 0 <= address - int(block) <= block.bytes.size - size)
    return block.bytes[address - int(block) :][:size]


def host_bytes(array):
    assert array.flags.c_contiguous
    return array.view(np.uint8)


class Function:
    def __init__(self, run, may_round_differently):
        self.run, self.may_round_differently = run, may_round_differently

    def prepare(self, formats):
        self.formats = formats

    def prepared_async_call(self, grid, block, stream, *arguments):
        assert contexts, "no context is current"
        assert all(type(count) is int and count > 0 for count in (*grid, *block))
        assert grid[0] < 2**31
        assert max(grid[1:]) <= 65535
        packed = struct.pack(self.formats, *arguments)
        before, outcomes = {block: block.bytes.copy() for block in blocks}, []
        for backwards in (False, True):
            for allocation, saved in before.items():
                allocation.bytes[...] = saved
            shapes = ((ctypes.c_uint * 3)(*shape) for shape in (grid, block))
            assert self.run(packed, ctypes.c_size_t(len(packed)), *shapes, backwards) == 0
            outcomes.append([allocation.bytes.tobytes() for allocation in before])
        assert outcomes[0] == outcomes[1] or self.may_round_differently, (
            "the result depends on the order of the threads"
        )


@functools.cache
def precompiled_header():
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    subprocess.run([*COMPILER, "-xc++-header", HEADER, "-o", f"{directory.name}/fibers.h.gch"], check=True)
    return directory


def module_from_buffer(source):
    assert contexts, "no context is current"
    code = source.decode()
    trampolines = map(TRAMPOLINE.format, re.findall(r"__launch_bounds__\(.*?\) (\w+)\(", code))
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/module.so"
        command = [*COMPILER, "-shared", "-include", f"{precompiled_header().name}/fibers.h", "-xc++", "-", "-o", path]
        subprocess.run([*command, "-lm"], input=code + "".join(trampolines), text=True, check=True)
        library = ctypes.CDLL(path)
    has_float_atomics = bool(re.search(r"kg_atomic\w*\([^)]*\b(float|double)\b", code))
    return SimpleNamespace(get_function=lambda name: Function(library[f"run_{name}"], has_float_atomics))


class Stream:
    handle = 77

    def wait_for_event(self, event):
        stream_orders.append((event, self.handle))

    def synchronize(self):
        assert contexts, "no context is current"


CONTEXT = SimpleNamespace(push=lambda: contexts.append(0), pop=contexts.pop, synchronize=Stream().synchronize)
DEVICE = SimpleNamespace(
    name=lambda: "a simulated GPU",
    compute_capability=lambda: (8, 0),
    get_attribute=LIMITS.__getitem__,
    retain_primary_context=lambda: CONTEXT,
)
DRIVER = SimpleNamespace(
    Device=[DEVICE].__getitem__,
    Context=CONTEXT,
    Stream=Stream,
    Error=OSError,
    MemoryError=MemoryError,
    device_attribute=SimpleNamespace(**{name: name for name in LIMITS}),
    DeviceMemoryPool=lambda: SimpleNamespace(allocate=Block),
    module_from_buffer=module_from_buffer,
    memset_d8_async=lambda address, value, size, stream: memory(address, size).fill(value),
    memcpy_htod_async=lambda to, source, stream: np.copyto(memory(to, source.nbytes), host_bytes(source)),
    memcpy_dtoh_async=lambda to, source, stream: np.copyto(host_bytes(to), memory(source, to.nbytes)),
    memcpy_dtod_async=lambda to, source, size, stream: np.copyto(memory(to, size), memory(source, size)),
)


def install():
    compile_to_cubin = cuda_driver.compile_to_cubin
    cuda_driver.driver = lambda: DRIVER
    cuda_driver.device_of = lambda pointer: 0
    cuda_driver.order_streams = lambda *streams: stream_orders.append(streams)
    cuda_driver.compile_to_cubin = lambda code, flags: compile_to_cubin(code, flags) and code.encode()
