"""Downloading the files that a schedule needs, side by side, before any of them is read."""

import concurrent.futures
from collections.abc import Callable

from ..._files.places.folder import MAX_DOWNLOADS
from .jobs import jobs_in
from .schedule import Schedule, Wave


def download_files(schedule: Schedule[Wave]) -> None:
    """Left to the jobs, which go through one file after another, the downloads would take turns."""
    if not any(tensor.data and tensor.data.access.downloads for tensor in schedule.tensors):
        return
    downloads: dict[Callable[[], object], None] = {}
    for wave in schedule.waves:
        for job in jobs_in(wave):
            if job.tensor.data is not None:
                downloads.update(dict.fromkeys(job.tensor.data.access.downloads))
    with concurrent.futures.ThreadPoolExecutor(MAX_DOWNLOADS) as pool:
        list(pool.map(lambda download: download(), downloads))
