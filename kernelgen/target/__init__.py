"""Printers. They make text, and know nothing of compilers or devices."""
