"""The sizes at which loading and saving change their way, shrunk for small tensors to cross."""

import contextlib
from unittest import mock

from hypothesis import strategies as st

from jaxmeta._build import shards
from jaxmeta._port.moving import columns, converting

# For each threshold, the values to try beside its own.
SHRUNK = {
    "_build.shards.MAX_JOINED_BYTES": [1, 64],
    "_build.shards.SMALL_SHARD_BYTES": [1],
    "_files.encodings.bitsandbytes._ELEMENTS_AT_ONCE": [1, 300],
    "_files.encodings.ggml._ELEMENTS_AT_ONCE": [256],
    "_files.encodings.lora._PRODUCTS_AT_ONCE": [1, 200],
    "_files.encodings.lora._TILE_ROWS": [1, 3],
    "_files.encodings.weight_norm._ELEMENTS_AT_ONCE": [1, 5000],
    "_files.formats.strided._WINDOW_BYTES": [1, 48],
    "_port.matching.word_index.SCANS_BEFORE_INDEXING": [0, 1],
    "_port.moving.converting.BAND_ROWS": [1, 2, 3],
    "_port.moving.converting.CACHE_LINE_BYTES": [1, 8],
    "_port.moving.converting.CROWDED_STRIDE_BYTES": [1, 8],
    "_port.moving.converting.LEAST_PLANNED_ELEMENTS": [0, 1],
    "_port.moving.converting.SHORTEST_LOOP": [1, 3],
    "_port.moving.cutting.LEAST_DIRECT_BYTES": [1],
    "_port.moving.cutting.LEAST_GAP_BYTES": [1, 12],
    "_port.moving.cutting.LEAST_REMOTE_GAP_BYTES": [1, 24],
    "_port.moving.cutting.MAX_BOX_BYTES": [8, 40, 400],
    "_port.moving.pages.LEAST_MAPPED_BYTES": [1],
    "_port.moving.schedule.MAX_WAVE_BOXES": [1, 3],
    "_port.moving.schedule.MAX_WAVE_BYTES": [1, 64],
    "_port.saving.schedule.MAX_WAVE_BYTES": [1, 64],
}


def _forget_plans():
    columns.joined.cache_clear()
    converting._passes.cache_clear()
    shards._shards_by_box.cache_clear()


@contextlib.contextmanager
def any_thresholds(data, least_box_bytes=0):
    """`data` is Hypothesis's. Each threshold is drawn by itself, and may keep its own value.

    Tensors of thousands of elements need `least_box_bytes`, or they take too many boxes.
    """
    with contextlib.ExitStack() as stack:
        for name, choices in SHRUNK.items():
            value = data.draw(st.sampled_from([*choices, None]), label=name)
            if value is not None:
                if name.endswith("MAX_BOX_BYTES"):
                    value = max(value, least_box_bytes)
                stack.enter_context(mock.patch(f"jaxmeta.{name}", value))
        _forget_plans()
        stack.callback(_forget_plans)
        yield
