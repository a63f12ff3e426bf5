"""The places that an address can name."""

from collections.abc import Callable

from . import hub, local, remote
from .folder import Location

# Each gives the location of an address that is its own, and `None` for any other. They are asked
# in order, and `remote` takes every URL, so a place with a scheme of its own goes before it.
PLACES: list[Callable[[str], Location | None]] = [hub.locate, remote.locate]


def locate(address: str) -> Location:
    for locate_in_place in PLACES:
        location = locate_in_place(address)
        if location is not None:
            return location
    return local.locate(address)
