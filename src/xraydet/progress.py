"""Progress reporting: a bar on a terminal, and periodic log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 20

logger = logging.getLogger(__name__)


def track_progress[T](
    iterable: Iterable[T], description: str, total: int | None, get_postfix: Callable[[], str] = str
) -> Iterator[T]:
    """Yield the elements of `iterable`, and report progress if logging is enabled at level INFO.

    Args:
        iterable: The elements to process.
        description: Text before the count.
        total: Number of elements, or None if it is unknown.
        get_postfix: Returns the current text after the count. By default there is none.
    """
    if not logger.isEnabledFor(logging.INFO):
        yield from iterable
    elif sys.stderr.isatty():
        with tqdm(iterable, description, total, leave=False, dynamic_ncols=True, delay=0.5) as progress_bar:
            for element in progress_bar:
                yield element
                progress_bar.set_postfix_str(get_postfix(), refresh=False)
    else:
        last_log_time = time.monotonic()
        for completed_count, element in enumerate(iterable, 1):
            yield element
            if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                logger.info("%s: %d/%s %s", description, completed_count, total or "?", get_postfix())
