"""What can be checked of the plug-in without vLLM. `make test-vllm` runs it."""

import json
import pickle
import sys
from unittest import mock

import transformers

from megatron_mpo.compat import vllm_plugin
from megatron_mpo.compat.huggingface import register_mla
from tests.support.ranks import ROOT


def test_it_registers_every_architecture_that_to_mla_writes(monkeypatch):
    written = {model.__name__: model.config_class.model_type for model in register_mla().values()}
    monkeypatch.setitem(sys.modules, "vllm", vllm := mock.Mock())
    monkeypatch.setattr(transformers.AutoConfig, "register", register := mock.Mock())
    vllm_plugin.register()
    assert {call.args[0] for call in vllm.ModelRegistry.register_model.mock_calls} == written.keys()
    configs = dict(call.args for call in register.mock_calls)
    assert configs.keys() == set(written.values())

    stored = json.loads((ROOT / "tests/release/v1/configs/qwen3_vl-mla/config.json").read_text())
    config = pickle.loads(pickle.dumps(configs["qwen3_vl_mla"].from_dict(stored)))  # as vLLM sends it to its workers
    assert config.text_config.mla_rope_pairs == stored["text_config"]["mla_rope_pairs"]
