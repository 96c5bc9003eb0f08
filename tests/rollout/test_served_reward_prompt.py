"""A served reward model is asked as it was trained."""

import json
from types import SimpleNamespace
from unittest import mock

from megatron_mpo.config import Config
from megatron_mpo.data.formats.turns import turn
from megatron_mpo.records import Sample
from megatron_mpo.rollout.client import ServedModel
from megatron_mpo.rollout.rewards import model


def test_a_request_has_the_system_prompt_and_template_arguments_of_the_served_folder(tmp_path):
    note = {"system_prompt": "Be brief.", "chat_template_kwargs": {"enable_thinking": False}}
    (tmp_path / "megatron_mpo.json").write_text(json.dumps(note))
    (cfg := Config()).generation.reward_model = "http://127.0.0.1:1/v1"
    sample = Sample((turn("user", "what"),), ((turn("assistant", "red"),),), (), {}, supervise_history=False)
    with mock.patch.object(model, "Client") as client:
        client.return_value.sole_model = ServedModel(id="rm", root=str(tmp_path))
        model.ServedRewardModel(cfg, 1)(SimpleNamespace(whole=lambda: sample))
    body = client.return_value.call.call_args.args[1]
    assert [each["role"] for each in body["messages"]] == ["system", "user", "assistant"]
    assert "Be brief." in json.dumps(body["messages"][0]) and body["chat_template_kwargs"] == {"enable_thinking": False}
