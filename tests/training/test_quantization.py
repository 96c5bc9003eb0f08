"""Real ModelOpt: the exports hold what was measured, and training rounds as ModelOpt does on transformers' model."""

import json
import re
import shutil
import sys

import pytest
import torch

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError
from megatron_mpo.cli import main
from megatron_mpo.compat import modelopt
from megatron_mpo.jobs.quantize import insert_quantizers
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def logprobs(model, processor, pairs):
    with torch.no_grad():
        return torch.cat(
            [oracle.token_logprobs(model, processor, row, side) for row in pairs for side in ("chosen", "rejected")]
        )


def as_served_in_fp8(source, folder):
    """The source's model, computing as a server does from the export's tensors."""
    model, tensors = oracle.load_model(source), models.read_tensors(folder)
    for name in (key.removesuffix(".input_scale") for key in tensors if key.endswith(".input_scale")):
        layer, scale = model.get_submodule(name), tensors[f"{name}.input_scale"]
        layer.weight.data = tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"]
        layer.register_forward_pre_hook(
            lambda _, x, s=scale: (x[0] / s).clamp(-448, 448).to(torch.float8_e4m3fn).float() * s
        )
    return model


def quantize(source, pairs, folder, *options):
    data = rows.write_jsonl(folder / "pairs.jsonl", pairs)
    arguments = [
        "--pretrained-checkpoint",
        source,
        "--data-path",
        data,
        "--output",
        folder / "out",
        "--no-shuffle",
        "--samples",
        4,
    ]
    main(["quantize", *map(str, arguments), "--num-workers", "1", *options])
    return folder / "out"


@pytest.mark.parametrize("scheme", modelopt.SCHEMES)
@pytest.mark.slow_after(1)
def test_the_export_drifts_as_the_report_says(scheme, checkpoint, tmp_path, capsys):
    pairs, processor = rows.pairs(tmp_path, (1, 0, 2) * 4), oracle.load_processor(checkpoint())
    folder = quantize(checkpoint(), pairs, tmp_path, "--format", scheme)
    report, tensors = capsys.readouterr().out, models.read_tensors(folder)

    narrow = {
        name
        for name, tensor in tensors.items()
        if tensor.dtype == (torch.float8_e4m3fn if scheme == "fp8" else torch.int8)
    }
    assert len(narrow) == 42 and all("language_model.layers" in name for name in narrow) and "42 weights" in report
    assert (folder / "tokenizer.json").read_bytes() == (checkpoint() / "tokenizer.json").read_bytes()
    served = (
        as_served_in_fp8(checkpoint(), folder) if scheme == "fp8" else oracle.load_model(folder)
    )  # by compressed-tensors
    drift = logprobs(served, processor, pairs[4:]) - logprobs(oracle.load_model(checkpoint()), processor, pairs[4:])
    # Where a value falls between two steps is chance, so the two agree in the mean and not token by token.
    assert float(re.search(r"drift +([\d.]+)", report)[1]) == pytest.approx(drift.abs().mean().item(), rel=0.25)
    assert 0.005 < drift.abs().mean() < 0.3


def test_experts_are_exported_one_by_one_in_fp8(checkpoint, tmp_path):
    export, note = (
        shutil.copytree(checkpoint("qwen3_moe-separate"), tmp_path / "export"),
        {"format_version": 1, "steps": 3},
    )
    (export / "megatron_mpo.json").write_text(json.dumps(note | {"card": {"metrics": {"loss": 0.5}}}))
    folder = quantize(export, rows.pairs(tmp_path, [0] * 5), tmp_path)
    assert json.loads((folder / "megatron_mpo.json").read_text()) == note | {"card": {}}
    assert "Held-out metrics" not in (folder / "README.md").read_text()
    assert json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["quant_algo"] == "FP8"
    tensors, name = models.read_tensors(folder), "model.layers.0.mlp.experts.3.up_proj.weight"
    source = models.read_tensors(checkpoint("qwen3_moe-separate"))[name]
    assert (tensors[name].float() * tensors[f"{name}_scale"] - source).norm() < 0.04 * source.norm()


@pytest.mark.parametrize(
    ("scheme", "ranks", "options"),
    [
        ("int8", 2, {"tp": 2}),
        ("fp8", 8, {"tp": 2, "sp": True, "pp": 2, "cp": 2, "recompute": "full"}),
        ("int8-static", 2, {"overlap_param_gather": True}),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_aware_training_has_modelopts_gradient(scheme, ranks, options, checkpoint, tmp_path):
    source, pairs = checkpoint("qwen3_vl"), rows.pairs(tmp_path, (1, 0, 1))
    processor, reference, plain, rounded = oracle.load_processor(source), *(oracle.load_model(source) for _ in range(3))

    def calibrate(model):
        for inputs in (oracle.encode(processor, row, side)[0] for row in pairs for side in ("chosen", "rejected")):
            model(
                **{
                    name: each[:, :-1] if each.shape == inputs["input_ids"].shape else each
                    for name, each in inputs.items()
                }
            )

    insert_quantizers(rounded, modelopt.SCHEMES[scheme], calibrate)
    for model in (plain, rounded):
        oracle.mpo(model, reference, processor, pairs)
    cfg = runs.gradient_config(source, rows.write_jsonl(tmp_path / "a.jsonl", pairs), 3, quantize=scheme, **options)
    ours = runs.assemble(on_ranks(ranks, runs.one_step, cfg, None), oracle.gradients(plain))

    ours, plain, rounded = (
        torch.cat([each[name].flatten() for name in ours]) for each in (ours, *map(oracle.gradients, (plain, rounded)))
    )
    assert (ours - rounded).norm() < 0.3 * (plain - rounded).norm()


def test_a_model_with_nothing_to_quantize_is_an_error():
    with pytest.raises(UserError, match="inserted no quantizer"):
        insert_quantizers(torch.nn.Sequential(torch.nn.Tanh()), modelopt.SCHEMES["fp8"], lambda _: None)


def test_without_the_extra_the_message_says_how_to_get_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelopt", None)
    for command in (["quantize", "--output", "x"], ["train", "--quantize", "fp8"]):
        with pytest.raises(SystemExit, match=r"pip install '\.\[modelopt\]'"):
            main([*command, "--pretrained-checkpoint", str(checkpoint()), "--data-path", __file__])


def _an_experts_output(cfg):
    """Expert 1's first matrix, read through its GEMM, when expert 0's is a thousand times larger."""

    with open_stepper(cfg) as trainer, torch.no_grad():
        linear = next(
            each for name, each in trainer.policy.stages[0].named_modules() if name.endswith("experts.linear_fc1")
        )
        linear.weight[0] *= 1000
        size = linear.weight.shape[2]
        out = linear(torch.eye(size), torch.tensor([0] + [size] * (len(linear.weight) - 1), dtype=torch.int32))
        return out.T.clone(), linear.weight[1].clone()


def test_each_of_a_stack_of_experts_is_rounded_to_its_own_range(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    out, weight = on_ranks(1, _an_experts_output, runs.config(checkpoint("qwen3_moe-separate"), data, quantize="fp8"))[
        0
    ]
    scale = weight.abs().max() / 448
    rounded = (weight / scale).to(torch.float8_e4m3fn).float() * scale
    torch.testing.assert_close(out / out.norm(), rounded / rounded.norm())  # the input's rounding is one factor
