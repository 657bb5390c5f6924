"""A digest of the code that decides a row's length, so that an index never outlives it."""

import sys
from pathlib import Path
from types import FunctionType

import xxhash

import rldata

PLANNING_PACKAGES = ("media", "records", "families", "dataset")


def code_digest(*classes: type) -> str:
    """rldata's planning code, and the files that define `classes` and their parents."""
    root = Path(rldata.__file__).parent
    files = {path for package in PLANNING_PACKAGES for path in (root / package).glob("*.py")}
    names = [cls.__qualname__ for cls in classes]
    for cls in (parent for child in classes for parent in child.__mro__):
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if file and Path(file).is_file():
            files.add(Path(file))
        else:  # defined in a notebook or a shell
            codes = [member.__code__ for member in vars(cls).values() if isinstance(member, FunctionType)]
            names += [repr((code.co_code, code.co_consts, code.co_names)) for code in codes]
    contents = sorted(xxhash.xxh3_128_digest(path.read_bytes()) for path in files)
    return xxhash.xxh3_128_hexdigest(b"".join(contents) + repr(names).encode())
