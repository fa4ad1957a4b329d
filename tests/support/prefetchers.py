"""Readers that take batches ahead of the loop."""

import queue
import threading


def one_ahead(batches):
    """As a prefetcher that copies the next batch to the device does."""
    held = []
    for batch in batches:
        held.append(batch)
        if len(held) > 1:
            yield held.pop(0)
    yield from held


def from_a_thread(batches):
    channel, end = queue.Queue(), object()
    thread = threading.Thread(target=lambda: [channel.put(it) for it in [*batches, end]])
    thread.start()
    thread.join()
    yield from iter(channel.get_nowait, end)
