"""The public transforms, one file per family."""
