"""Bringing a split's event files in line with a checkpoint's history, by appending alone.

TensorBoard has two loaders. The Python one forgets every step from a START event's on. The Rust one
ignores START, and forgets a tag's later steps when it meets an earlier one. So where the files and
the history part, this writes START at the last step they share, then the history again from there.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

_EventsByTag = dict[str, dict[int, Event]]


def catch_up_events(
    written: Iterable[Event], history: Iterable[Event], resumed_at: int | None
) -> Iterator[Event]:
    """Yield the events that leave `history`, and whatever else was written up to `resumed_at`, or at all."""
    shown, wanted = _by_tag(written), _by_tag(history)
    for tag, events in shown.items():
        for step, event in events.items():
            known = wanted[tag].get(step)
            is_kept = resumed_at is None or step <= resumed_at
            if is_kept and (known is None or _content(known) == _content(event)):
                wanted[tag][step] = event  # keeps its wall time
    starts = [step for tag in wanted for step in _parting(shown[tag], wanted[tag])]
    if resumed_at is not None:
        starts.append(resumed_at + 1)
    if not starts:
        return
    start = min(starts)
    if any(shown.values()):
        # The Python loader takes the first START it ever sees for the run's beginning.
        yield from [Event(step=start, session_log=SessionLog(status=SessionLog.START))] * 2
    again = (event for events in wanted.values() for step, event in events.items() if step >= start)
    yield from sorted(again, key=lambda event: event.step)


def contradicts(written: Iterable[Event], history: Iterable[Event]) -> bool:
    """Return whether the two have different values for some tag and step."""
    shown = _by_tag(written)
    return any(
        step in shown[tag] and _content(shown[tag][step]) != _content(event)
        for tag, events in _by_tag(history).items()
        for step, event in events.items()
    )


def _by_tag(events: Iterable[Event]) -> _EventsByTag:
    """Return what the Rust loader would show."""
    series: _EventsByTag = defaultdict(dict)
    for event in events:
        if event.summary.value:
            steps = series[event.summary.value[0].tag]
            while steps and next(reversed(steps)) >= event.step:
                steps.popitem()
            steps[event.step] = event
    return series


def _parting(shown: dict[int, Event], wanted: dict[int, Event]) -> Iterator[int]:
    """Yield the step from which a tag must be written again, if it must."""
    differing = [step for step in shown.keys() | wanted.keys() if shown.get(step) is not wanted.get(step)]
    if differing and wanted:
        first = min(differing)
        yield max((step for step in wanted if step <= first), default=min(wanted))


def _content(event: Event) -> bytes:
    return event.summary.SerializeToString()  # unlike the messages, equal for NaN
