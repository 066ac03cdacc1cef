"""`profile`: the time of each loop nest, its rates, and what keeps it from threads or vectors.

`timers.py` prints a kernel's C with timers, and `runs.py` runs that. `nests.py` relates the timers to the written
instructions, `advice.py` finds causes and cures, and `report.py` shows the result. `entry.py` joins them.
"""
