"""`BlockCache`: small reads that lie near each other share one request."""

import collections
import threading
from collections.abc import Callable

MAX_CACHE_BYTES = 2**25


class _Block:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.content: bytes | None = None
        self.failure: Exception | None = None


class BlockCache:
    """The blocks that were last read of one folder's files. Threads may share it."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._lock = threading.Lock()
        self._blocks: collections.OrderedDict[tuple[object, int], _Block]
        self._blocks = collections.OrderedDict()

    def read(
        self, file: object, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes:
        """A range of one version of a file, for which `file` is the key.

        `fetch(start, stop)` gives a block's bytes, which are fewer only at the end of the file.
        """
        pieces = []
        while start < stop:
            skipped = start % self.block_bytes
            origin = start - skipped
            pieces.append(self._content_at(file, origin, fetch)[skipped : stop - origin])
            start = origin + self.block_bytes
        return b"".join(pieces)

    def _content_at(self, file: object, origin: int, fetch: Callable[[int, int], bytes]) -> bytes:
        with self._lock:
            block = self._blocks.setdefault((file, origin), _Block())
            self._blocks.move_to_end((file, origin))
            if len(self._blocks) * self.block_bytes > MAX_CACHE_BYTES:
                self._blocks.popitem(last=False)
        with block.lock:
            # A failure is kept too, or else each waiting thread would go through the retries.
            if block.failure is not None:
                raise block.failure
            if block.content is None:
                try:
                    block.content = fetch(origin, origin + self.block_bytes)
                except Exception as error:
                    block.failure = error
                    raise
            return block.content
