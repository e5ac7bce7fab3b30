"""A TRL that reads whole logits gets the plain run's result, and the advice to upgrade."""

import pytest

from tests.support.architectures import skipped
from tests.support.trl_trainers import HAS_FUSED_HEAD, assert_same_in_trl

pytestmark = pytest.mark.skipif(HAS_FUSED_HEAD, reason="test_trl.py covers this TRL")


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_language_models_stay_padded(tmp_path, caplog, name):
    assert skipped(assert_same_in_trl(tmp_path, name, "llama")) == (0, 0)
    assert "Upgrade TRL" in caplog.text


def test_reward_models_skip_padding_and_shared_prompts(tmp_path):
    assert skipped(assert_same_in_trl(tmp_path, "Reward", "llama"))[0] > 0.5
