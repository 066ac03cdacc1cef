"""Math functions on whole vectors, for the C target. They need no library, so they build for any CPU.

`functions.py` has the algorithms, written as arithmetic on the symbolic vectors of `terms.py`. Each covers the ordinary
arguments, and leaves the lanes with any other to the C library, which so decides all special values. No lane's result
depends on another lane.
"""
