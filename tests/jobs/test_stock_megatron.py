"""megatron-core's own GPTModel loads what we write, and we read what it saves."""

import json
import shutil
import sys

import pytest
import torch

from megatron_mpo import UserError
from megatron_mpo.jobs import convert
from megatron_mpo.models.opening import open_model
from tests.support import models, oracle
from tests.support.ranks import run_command

# GPTModel has neither YaRN for plain attention, nor transformers' choice among groups of experts, nor its own epsilon
# for the latents' norms. None of them changes a key.
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
DEEPSEEK = PLAIN_ROPE | {"rms_norm_eps": 1e-6, "n_group": 1, "topk_group": 1, "rope_interleave": True}
MODELS = {
    "qwen3": {},
    "qwen2-tied": PLAIN_ROPE,
    "qwen3_moe-separate": {},  # with a dense layer, so its layers are numbered
    "qwen3_vl_moe-released": {},  # its decoder, whose layers and experts are stacked
    "deepseek_v3-separate": DEEPSEEK,
    "deepseek_v3-plain-dense": DEEPSEEK,
}
TOKENS = torch.randint(0, 300, (1, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    for name, folder in made.items():
        config = shutil.copytree(checkpoint(name), folder / "hf") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | MODELS[name]))
        convert.import_native(str(folder / "hf"), folder / "ours", shard_gb=1e-4)
        torch.save(TOKENS, folder / "tokens.pt")
    result = run_command([sys.executable, "-m", "tests.support.stock_megatron", *made.values()], timeout=150)
    assert result.returncode == 0, result.stderr[-3000:]
    return made


def test_in_both_directions(folders, subtests):
    """One test, so that only one worker pays for starting Megatron."""
    for name, folder in folders.items():
        with subtests.test(name):
            with torch.no_grad():
                expected = oracle.load_model(folder / "hf")(TOKENS).logits
            gap = (torch.load(folder / "logits.pt")[..., : expected.shape[-1]] - expected).abs().max()
            print(f"{name}: logits differ from transformers' by {gap:.1e}")
            assert gap < 1e-4

            if models.sees_images(name):
                with pytest.raises(UserError, match=r"vision_model\..* is missing"):
                    open_model(str(folder / "theirs"), str(folder / "hf"))
                continue
            said = convert.export_model(folder / "theirs", folder / "back", hf_model=str(folder / "hf"))
            assert "a vocabulary of 512 and the config 331" in said
            actual, source = (models.read_tensors(folder / each) for each in ("back", "hf"))
            torch.testing.assert_close(actual, source, rtol=0, atol=0)
