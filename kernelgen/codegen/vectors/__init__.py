"""Vector code for the loops that are tagged `vec` or `simd`. `loops.vectorize` is the entry point.

On the CPU, lane `k` of a vector runs the iteration `loop + k`, and masks take the place of control flow that differs
from lane to lane. A loop's body is first simplified as scalar code, by these modules in turn:

    exits.py               turns the flags that end inner loops into breaks
    accumulators.py        gives each lane an accumulator of its own
    complex_parts.py       splits complex numbers into their parts
    single_assignment.py   turns variables into constants where it can
    interior.py            splits off the iterations at which a periodic or clamped index wraps
    narrowing.py           computes small integers in narrow types, so that a vector holds more of them

`divergence.py` then finds what differs between lanes, and `statements.py` rewrites the body, with `values.py` and
`memory.py`. `interleaving.py` runs several vectors side by side.
"""
