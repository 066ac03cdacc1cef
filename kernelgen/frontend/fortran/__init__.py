"""The Fortran front end. `routines.py` makes a kernel of a whole routine, and `regions.py` of its loop nests."""
