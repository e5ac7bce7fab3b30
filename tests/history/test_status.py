import json
import os
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_trainkit._history.status import Resume, Stage, Status, this_machine

RUNNING = Status(Stage.RUNNING, 40, 300, time.time(), machine="elsewhere", patience=3600)
JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=6)


def test_a_status_survives_its_record():
    status = replace(
        RUNNING, resumes=[Resume(20, 5.0, "interrupted by SIGTERM at step 25")], checkpoints=[20]
    )
    assert Status.from_record(json.loads(json.dumps(status.as_record()))) == status


@given(st.sampled_from(Stage), st.dictionaries(st.sampled_from(sorted(vars(Status()))), JSON))
def test_a_damaged_record_can_still_be_told(stage, fields):
    status = Status.from_record(fields | {"stage": str(stage)}).as_of_now()
    assert all(sentence.strip() for sentence in [str(status), *status.details()])


@pytest.mark.parametrize(
    ("changes", "stage"),
    [
        ({}, Stage.RUNNING),
        ({"time": time.time() - 4000}, Stage.LOST),
        ({"patience": 0}, Stage.UNKNOWN),
        ({"machine": this_machine(), "pid": os.getpid(), "patience": 0}, Stage.RUNNING),
        ({"machine": this_machine(), "pid": os.getpid(), "time": 1000.0}, Stage.LOST),
    ],
    ids=["in time", "overdue", "no promise", "its process lives", "a later process has its id"],
)
def test_a_running_run_is_told_from_a_dead_one(changes, stage):
    assert replace(RUNNING, **changes).as_of_now().stage is stage
