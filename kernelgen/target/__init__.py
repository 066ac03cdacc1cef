"""Printers. They make text, and start no compiler or device."""
