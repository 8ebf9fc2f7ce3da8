"""Tells whether memory is shareable."""

from pathlib import Path


def allocation_of(address):
    """Returns the inode of the library's allocation in which an address lies, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end and name == ["/memfd:tutti", "(deleted)"]:
            return int(inode)
    return None
