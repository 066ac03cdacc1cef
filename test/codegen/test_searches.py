"""Loops that look for an element skip blocks of iterations, and find what the plain loop finds."""

import ctypes
import mmap

import numpy as np
import pytest
from support import assert_as_cpython, random

import kernelgen as kg

# Around the first block that is tested, and with a partial block at the end.
LENGTHS = (0, 1, 255, 320, 321, 1000)


def least(x):
    best, position = np.inf, -1
    for i in range(len(x)):
        if x[i] < best:
            best, position = x[i], i
    return position


def two_greatest_gaps(x):
    first = second = np.float64(0)
    for i in range(1, len(x)):
        gap = abs(x[i] - x[i - 1])
        if gap > first:
            first, second = gap, first
        elif gap > second:
            second = gap
    return first, second


def last_large(x):
    for i in range(len(x) - 1, -1, -1):
        if x[i] > 0.997:
            return i
    return -1


def position_of_greatest(x):
    return np.argmax(x * x)


@pytest.mark.parametrize("function", [least, two_greatest_gaps, last_large, position_of_greatest])
def test_a_search(function):
    arrays = [np.random.default_rng(n).random(n) for n in LENGTHS]
    ties, with_nan = np.round(arrays[-1], 1), np.where(np.arange(1000) % 450 == 449, np.nan, arrays[-1])
    arrays += [ties, with_nan, np.linspace(1, 0, 777), np.linspace(0, 0.9, 777)]
    assert "is a search" in assert_as_cpython(function, *((x,) for x in arrays)).explain()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_the_position_of_the_least_in_each_row(dtype):
    def positions(a):
        return np.argmin(a, axis=1)

    assert "is a search" in assert_as_cpython(positions, ((100 * abs(random(3, 999))).astype(dtype),)).explain()


@pytest.mark.parametrize("boundscheck", [True, False])
def test_nothing_is_read_past_a_sentinel(boundscheck):
    def length(text, limit):
        for i in range(limit):
            if text[i] == 0:
                return i
        return -1

    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    text = pages[mmap.PAGESIZE - 1001 : mmap.PAGESIZE]
    text[:-1] = 1
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0)
    assert kg.jit(length, boundscheck=boundscheck)(text, 5000) == 1000
