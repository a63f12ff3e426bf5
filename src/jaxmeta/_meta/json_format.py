"""What the writer and the reader of jaxmeta's JSON agree on. docs/json.md specifies it."""

FORMAT = "jaxmeta"
VERSION = 1
MAX_LENGTH = 2**28
MAX_NESTING = 100
