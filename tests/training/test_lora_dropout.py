"""LoRA's dropout: PEFT's arithmetic, with a mask for each token that no layout changes."""

import collections
import functools

import peft
import pytest
import torch

from megatron_mpo import train
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.training.test_lora import MOE, _step_from, pefts_adapter

PROBABILITY = 0.25
LORA = {"lora_rank": 3, "lora_alpha": 5, "lora_targets": ["all-linear"], "lora_dropout": PROBABILITY}
PLAIN = {"share_prompt": False, "micro_batch_size": 1}


def _step_with_masks(cfg, adapter):
    """On one rank: the step, and for each site the masks of each example, in the order in which the layer saw them."""
    from megatron_mpo.models.lora.dropout import Dropout, random_keys

    before, found = Dropout.before, collections.defaultdict(list)

    def recording(self, linear, inputs, a, row_keys, features):
        if (row_keys != 1).any():  # or it is the blank image of a micro-batch without media
            found[int(features[0]), self.keys._items[0].example].append(self.kept(row_keys, features))
        return before(self, linear, inputs, a, row_keys, features)

    Dropout.before = recording
    result = _step_from(cfg, adapter)
    names = peft.PeftConfig.from_pretrained(adapter).target_modules
    sites = {int(random_keys(name.encode(), 1)): name for name in sites_in(cfg, names)}
    masks = collections.defaultdict(list)
    for key, example in sorted(found):
        masks[sites.get(key, key)] += found[key, example]
    return result, {name: torch.cat(each) for name, each in masks.items()}


def sites_in(cfg, suffixes):
    modules = oracle.load_model(cfg.checkpoint.pretrained_checkpoint).named_modules()
    return [name for name, _ in modules if name.endswith(tuple(suffixes))]


class Replay(torch.nn.Module):
    """Stands in for PEFT's dropout. A sequence's last token predicts nothing, so we do not compute it."""

    def __init__(self, masks, *, has_last_token):
        super().__init__()
        self.masks, self.extra = masks, int(has_last_token)

    def forward(self, inputs):
        count = inputs.shape[:-1].numel() - self.extra
        kept, self.masks = self.masks[:count], self.masks[count:]
        return inputs * torch.nn.functional.pad(kept, (0, 0, 0, self.extra)).view_as(inputs) / (1 - PROBABILITY)


@pytest.fixture(scope="module")
def plain(checkpoint, tmp_path_factory):
    """A step on one rank, with each response after its own copy of the prompt."""

    @functools.cache
    def run(model):
        folder = tmp_path_factory.mktemp("dropout")
        pairs = rows.pairs(folder, (1, 0, 2, 1) if models.sees_images(model) else (0, 0, 0, 0))
        policy, data = pefts_adapter(checkpoint(model), folder), rows.write_jsonl(folder / "pairs.jsonl", pairs)
        config = functools.partial(runs.gradient_config, checkpoint(model), data, len(pairs), **LORA)
        ((result, masks),) = on_ranks(1, _step_with_masks, config(**PLAIN), folder)
        return {"pairs": pairs, "policy": policy, "folder": folder, "config": config, "result": result, "masks": masks}

    return run


def test_given_the_same_masks_the_gradients_are_pefts(plain, checkpoint):
    run = plain("qwen3_vl")
    replays = []
    for name, layer in run["policy"].base_model.model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.lora_dropout["default"] = Replay(run["masks"][name], has_last_token="language_model" in name)
            replays.append(layer.lora_dropout["default"])
    start, processor = oracle.load_model(checkpoint()), oracle.load_processor(checkpoint())
    values = oracle.mpo(run["policy"], start, processor, run["pairs"])
    assert not any(len(each.masks) for each in replays)

    trained = ((name, each) for name, each in run["policy"].named_parameters() if each.requires_grad)
    gradients = {name.removeprefix("base_model.model.").replace(".default", ""): each.grad for name, each in trained}
    assert {name: run["result"][0][name] for name in values} == pytest.approx(values, rel=1e-4, abs=2e-6)
    assert max(runs.relative_errors(runs.assemble([run["result"]], gradients), gradients).values()) < 1e-4


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl", 4, {"tp": 2, "sp": True, "pp": 2, "micro_batch_size": 1, "recompute": "full"}),
        (MOE, 4, {"tp": 2, "cp": 2, "ep": 2, "etp": 2}),
        ("qwen3_vl", 8, {"tp": 2, "pp": 2, "vpp": 2, "recompute": "full", "overlap_param_gather": True}),
        ("qwen3_vl-mla", 4, {"tp": 2, "sp": True, "pp": 2, "micro_batch_size": 1, "recompute": "selective"}),
        ("smolvlm", 2, {"cp": 2, "recompute": "full"}),
        ("internvl", 2, {"tp": 2}),
        ("qwen2_5_vl", 2, {"tp": 2, "sp": True}),
        ("deepseek_v3-separate", 4, {"tp": 2, "ep": 2, "recompute": "full"}),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_no_layout_or_sharing_changes_a_gradient(model, ranks, options, plain):
    run = plain(model)
    results = on_ranks(ranks, _step_from, run["config"](**options), run["folder"])

    shapes = collections.defaultdict(list)
    for name, box, _ in run["result"][1]:
        shapes[name].append([each.stop for each in box])
    like = {name: torch.empty(torch.tensor(stops).amax(0).tolist()) for name, stops in shapes.items()}
    expected = runs.assemble([run["result"]], like)
    assert results[0][0]["loss"] == pytest.approx(run["result"][0]["loss"], rel=1e-5)
    assert max(runs.relative_errors(runs.assemble(results, like), expected).values()) < 1e-4


def test_every_token_patch_and_expert_row_has_its_own_mask(plain):
    masks = plain(MOE)["masks"]
    assert any(isinstance(name, int) for name in masks), "the experts' stacks, which are no module of transformers"
    for name, kept in masks.items():
        assert kept.any(0).all(), f"a column of A gets no gradient in {name}"
        assert len(kept.unique(dim=0)) > 0.45 * len(kept), f"only a pair's two copies of its prompt are alike in {name}"


def _masks(names):
    from megatron_mpo.models.lora.dropout import Dropout, random_keys

    return torch.stack([Dropout(0.2).kept(*(random_keys(name, 512) for name in each)) for each in names]).float()


def test_masks_are_as_independent_as_torchs_across_tokens_features_sites_and_steps():
    (masks,) = on_ranks(1, _masks, [(b"step 1", b"q"), (b"step 2", b"q"), (b"step 1", b"k")])
    ours, theirs = masks[0], (torch.rand(512, 512, generator=torch.Generator().manual_seed(0)) >= 0.2).float()
    assert ours.mean().item() == pytest.approx(0.8, abs=0.003)
    for lines in (ours, ours.T):
        spreads = [(each.corrcoef() - torch.eye(512)).std().item() for each in (lines, theirs)]
        assert spreads[0] == pytest.approx(spreads[1], rel=0.03)
    torch.testing.assert_close(masks.flatten(1).corrcoef(), torch.eye(3), rtol=0, atol=0.008)


@pytest.mark.slow
def test_the_same_examples_get_other_masks_in_the_next_step_and_none_in_an_evaluation(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, (0, 0)))
    held_out = rows.write_jsonl(tmp_path / "held_out.jsonl", rows.pairs(tmp_path, (0,), seed=1))
    pefts_adapter(checkpoint("qwen3"), tmp_path / "adapter")
    options = {"lora_adapter": tmp_path / "adapter", "lora_dropout": PROBABILITY, "lr": 0.0, "train_iters": 2}
    on_ranks(
        1,
        train,
        runs.config(checkpoint("qwen3"), data, "dpo", **options, valid_data_path=held_out, save=tmp_path / "run"),
    )
    first, second = (step["rewards/chosen"] for step in runs.steps_of(tmp_path / "run"))
    assert abs(first - second) > 1e-3 and runs.evaluations_of(tmp_path / "run")[0]["eval/rewards/chosen"] == 0
