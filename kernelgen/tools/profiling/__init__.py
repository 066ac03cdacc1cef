"""`profile`: the time of each loop nest, its rates, and what keeps it from threads or vectors.

`timers.py` prints a kernel's C with timers, and `runs.py` runs that; `launches.py` times a device. `nests.py` relates
the timers to the written instructions, `advice.py` finds causes and cures, and `rows.py` makes the rows. For a host
program, `sampling.py` and `host_rows.py` do all that. `report.py` shows the result, and `entry.py` joins them.
"""
