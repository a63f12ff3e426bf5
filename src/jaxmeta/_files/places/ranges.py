"""HTTP's requests for a range of bytes, and the proof that an answer holds that range."""

import re

from ..._meta.errors import ReadError

_CONTENT_RANGE = re.compile(
    r"bytes[ =](?P<first>\d{1,20})-(?P<last>\d{1,20})/(?P<size>\d{1,20}|\*)"
)


def range_headers(start: int, stop: int) -> dict[str, str]:
    # The range of a compressed answer would count its compressed bytes.
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def require_range(content_range: str, start: int, count: int) -> int | None:
    """Refuses a body that is not `count` of the file's bytes from `start`.

    Gives the file's size, if it is told.
    """
    parts = _CONTENT_RANGE.fullmatch(content_range)
    if parts is None or (int(parts["first"]), int(parts["last"]) + 1) != (start, start + count):
        raise ReadError(
            f"the server sent another range than the one from byte {start:,}: "
            f"{count:,} bytes, marked {content_range!r:.80}"
        )
    return None if parts["size"] == "*" else int(parts["size"])
