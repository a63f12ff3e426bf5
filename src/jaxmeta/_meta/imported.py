"""Recognising the objects of libraries that jaxmeta never imports, such as Flax's."""

import sys


def imported_class(module: str, name: str) -> tuple[type, ...]:
    """A library's class, for `isinstance`. It is `()`, which nothing matches, until it is imported.

    That misses nothing, since an instance can only exist once its owner has imported the library.
    """
    cls = getattr(sys.modules.get(module), name, None)
    return () if cls is None else (cls,)
