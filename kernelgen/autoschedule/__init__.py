"""Automatic scheduling. It only calls public transforms, so the one check covers it."""
