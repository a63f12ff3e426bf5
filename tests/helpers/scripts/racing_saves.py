"""Forks that save to one folder at once, while this loads it: python racing_saves.py FOLDER..."""

import contextlib
import itertools
import multiprocessing
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
import helpers.stores  # noqa: F401 (it registers its file systems)
from helpers.saves import loaded_version, save

import jaxmeta as jm
from jaxmeta._port.saving import locking

locking.POLL_SECONDS = 0.002
forks = multiprocessing.get_context("fork")


def run(version, folder, files, start):
    start.wait()
    try:
        save(version, folder, files, overwrite=True)
    except jm.MetaError as error:
        sys.exit(2 if isinstance(error, OSError) else 1)


for root, (first, second) in itertools.product(sys.argv[1:], [(1, 3), (3, 3)]):
    folder, start = f"{root}/{first}-{second}", forks.Barrier(2)
    save(0, folder, 3)
    racers = {}
    for version, files in [(1, first), (2, second)]:
        racers[version] = forks.Process(target=run, args=(version, folder, files, start))
        racers[version].start()
    while any(racer.is_alive() for racer in racers.values()):
        with contextlib.suppress(jm.ReadError):
            loaded_version(folder)
    assert {racer.exitcode for racer in racers.values()} <= {0, 2}
    assert racers[loaded_version(folder)].exitcode == 0
print("done")
