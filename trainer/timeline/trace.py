"""`timeline.json`, in the Chrome trace format that Perfetto opens."""

import json
from typing import Any

from shoal.trainer.timeline.idle import Recording

FORMAT_VERSION = 1


def as_json(ranks: Recording) -> str:
    origin = min(span.start for spans in ranks for span in spans)
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(ranks):
        where = {"pid": rank + 1, "tid": rank + 1}  # Perfetto keeps 0 for the kernel's idle task
        names = {"process_name": f"rank {rank}", "thread_name": "work"}
        events += [{"name": k, "ph": "M", **where, "args": {"name": v}} for k, v in names.items()]
        for span in spans:
            # Whole microseconds, so that rounding cannot make neighbours overlap.
            start, end = (round((time - origin) * 1e6) for time in (span.start, span.end))
            details = {"rank": rank, "step": span.step, "chunk": span.chunk, "stage": span.stage}
            events.append(
                {
                    "name": span.kind if span.chunk is None else f"{span.kind} {span.chunk}",
                    "cat": span.kind,
                    "ph": "X",
                    "ts": start,
                    "dur": end - start,
                    **where,
                    "args": {key: value for key, value in details.items() if value is not None},
                }
            )
    trace = {"traceEvents": events, "metadata": {"format_version": FORMAT_VERSION}}
    return json.dumps(trace)
