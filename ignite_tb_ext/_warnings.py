"""One warning for each cause of trouble, and never an exception."""

import logging
import warnings
from collections.abc import Hashable

from ignite_tb_ext._secrets import redacted


class WarnOnce:
    """Remembers what its owner has already warned about."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def warn(self, cause: Hashable, message: str) -> None:
        if cause in self._seen:
            return
        self._seen.add(cause)
        message = redacted(message)
        try:
            warnings.warn(message, stacklevel=2)
        except Warning:  # a filter has made it an error, but logging must not end a run
            logging.getLogger("ignite_tb_ext").warning(message)

    def report(self, subject: str, error: BaseException, *, key: Hashable = None) -> None:
        """Warn of an exception. Its cause is its type and error number, and `key`."""
        cause = (type(error).__name__, getattr(error, "errno", None), key)
        detail = f"{type(error).__name__}: {str(error).rstrip('.')}"
        self.warn(cause, f"{subject} ({detail}). Training goes on; this is said only once.")
