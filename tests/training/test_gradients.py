"""The layout never changes the result: every gradient is that of transformers' model, one sequence at a time."""

import functools

import pytest
import torch

from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

TOLERANCE = 1e-4
REWARD_ROUNDING = 1e-6  # a reward is 0.1 x the difference of two float32 sums near 40, and may itself be near 0
MIXED = (1, 0, 3, 1, 0, 2)  # images in each row
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
FROZEN_ENCODER = {"freeze_vision_model": True}
MOE = "qwen3_vl_moe-released"


def case(model, ranks, *, images=MIXED, tier=None, **options):
    """`tier` is "slow", or "versions" for a case that CI also runs on the newest megatron-core."""
    words = [f"{name}{'' if value is True else value}" for name, value in options.items()]
    words += [f"images{''.join(map(str, images))}"] * (images != MIXED)
    marks = [pytest.mark.anywhere] if ranks <= 2 else []
    if tier:
        marks.append(getattr(pytest.mark, tier))
    if ranks == 2 and tier != "slow" and model in ("qwen3_vl", "smolvlm", MOE):
        marks.append(pytest.mark.quick)
    return pytest.param(model, ranks, images, options, id="-".join([model, f"{ranks}ranks", *words]), marks=marks)


CASES = [
    case("qwen3_vl", 1, tier="versions"),
    case("qwen3_vl", 2, tier="slow"),
    case("qwen3_vl", 2, tp=2, tier="slow"),
    case("qwen3_vl-tied", 1, tier="slow"),
    case("qwen3_vl-tied", 2),
    case("qwen3_vl-tied", 2, tp=2, tier="versions"),
    # Packing and sharing
    case("qwen3_vl", 1, micro_batch_size=1, tier="slow"),
    case("qwen3_vl", 1, seq_length=100),
    case("qwen3_vl", 1, share_prompt=False, tier="slow"),
    case("qwen3_vl", 2, share_prompt=False, micro_batch_size=1, tier="slow"),
    # Families
    *(case(model, 2, tp=2) for model in ("llama-tied-old", "qwen2-old")),
    *(case(model, 2, tp=2, tier="slow") for model in ("qwen3", "qwen3_vl-old")),
    *(case(model, 1, tier="slow") for model in ("llama", "qwen3_moe-separate")),
    case("qwen3_vl_moe", 1),
    # Each parallelism alone
    case("qwen3_vl", 2, tp=2, sp=True, tier="versions"),
    case("qwen3_vl", 4, tp=4, tier="versions"),  # more ranks than key heads
    case("qwen3_vl", 2, pp=2, tier="slow"),
    case("qwen3_vl-tied", 4, pp=4, micro_batch_size=2, tier="slow"),  # 3 + 1 + 1 + 1 layers
    case("qwen3_vl-tied", 2, pp=2, vpp=2, micro_batch_size=2, tier="versions"),
    case("qwen3", 2, pp=2, num_layers_in_last_pipeline_stage=1, tier="slow"),
    case("qwen3_vl", 2, cp=2, tier="slow"),
    case("qwen3_vl", 4, cp=4),  # more ranks than key heads
    case("qwen3_vl", 1, recompute="selective", tier="versions"),
    case("qwen3_vl", 1, recompute="full", tier="slow"),
    case(MOE, 2, ep=2),
    case(MOE, 2, tp=2, tier="versions"),
    case(MOE, 2, tp=2, etp=1, tier="slow"),
    case(
        MOE,
        2,
        ep=2,
        gradient_accumulation_fusion=False,
        recompute="full",
        recompute_method="block",
        recompute_num_layers=2,
    ),
    case(MOE, 2, pp=2, vpp=2, overlap_p2p_comm=True, micro_batch_size=1),
    case("qwen3_moe-separate-old", 4, ep=2, tier="slow"),
    # Ranks that have little or nothing to do
    case("qwen3_vl", 2, images=(2, 0), **OVERLAP),  # a data rank with only text
    case(MOE, 4, images=(1, 0, 0), ep=2, **OVERLAP, tier="versions"),  # and one with no rows at all
    case("qwen3_vl", 4, images=(6,), cp=2, tp=2, sp=True),  # images cut by every shard; a rank with no supervised token
    case(
        "qwen3_vl", 2, images=(0, 1), cp=2, micro_batch_size=1, **OVERLAP, tier="versions"
    ),  # a context rank with no image
    # Mixes
    case("qwen3_vl-tied", 8, tp=2, sp=True, pp=2, cp=2, recompute="full", micro_batch_size=2, tier="slow"),
    case("qwen3_vl-tied", 8, tp=2, pp=2, vpp=2, recompute="selective", micro_batch_size=1, **OVERLAP, tier="slow"),
    case(MOE, 8, tp=2, pp=2, vpp=2, cp=2, ep=4, recompute="full", micro_batch_size=3, **OVERLAP, tier="versions"),
    case("qwen3_vl_moe-tied", 8, tp=2, cp=2, ep=2, etp=2, share_prompt=False, tier="slow"),
    # Latent attention
    case("qwen3_vl-mla", 1, tier="slow"),
    case("qwen3_vl-mla", 2, tp=2, share_prompt=False, recompute="selective", tier="versions"),
    case("qwen3_vl_moe-mla-released", 8, tp=2, pp=2, cp=2, ep=2, recompute="full", micro_batch_size=3, tier="slow"),
    case("llama-mla-tied", 4, cp=4, tier="slow"),
    case("qwen3_moe-mla-separate", 2, ep=2, train_only_attention=True, **OVERLAP),
    case("deepseek_v3-separate", 1, share_prompt=False, tier="slow"),
    case("deepseek_v3-separate", 2, tp=2, recompute="selective", tier="versions"),
    case("deepseek_v3-separate", 8, tp=2, pp=2, cp=2, ep=2, recompute="full", micro_batch_size=3, tier="slow"),
    case("deepseek_v3-plain", 4, tp=2, ep=2, **OVERLAP, tier="slow"),
    case("deepseek_v3-dense", 2, tp=2, tier="slow"),  # without experts, TP comes without SP
    # Frozen parts
    case("qwen3_vl", 2, tp=2, freeze_vision_model=True, recompute="full"),
    case("qwen3_vl", 2, freeze_vision_model=True, freeze_vision_projection=True, **OVERLAP),
    case("qwen3_vl", 2, tp=2, sp=True, freeze_vision_projection=True, tier="slow"),
    case("qwen3_vl-tied", 4, pp=2, freeze_language_model=True, recompute="full"),
    # The replicated vision encoder, trained and frozen, where some rank has no image to encode
    *(
        # Each layout is in `make test` twice: once with each model, and once with each state of the encoder.
        case(model, ranks, images=images, **layout, **frozen, tier="slow" if (m + f + n) % 2 else None)
        for m, model in enumerate(("smolvlm", "qwen3_vl"))
        for f, frozen in enumerate(({}, FROZEN_ENCODER))
        for n, (ranks, images, layout) in enumerate(
            [
                (2, (1, 0, 2), {"tp": 2, "sp": True, "micro_batch_size": 1, **OVERLAP}),
                (2, (1, 0, 2), {"cp": 2, "micro_batch_size": 1}),
                (2, (1, 0, 2), {"pp": 2, "micro_batch_size": 2}),
                (2, (2, 0), {"overlap_grad_reduce": True}),
            ]
        )
    ),
    case("smolvlm", 1, tier="slow"),
    case("idefics3-tied", 2, tp=2, recompute="full"),
    case("idefics3", 4, tp=2, cp=2, **FROZEN_ENCODER, freeze_vision_projection=True, tier="slow"),
    case("idefics3", 2, freeze_vision_projection=True, recompute="selective", tier="slow"),
    case(
        "smolvlm-tied",
        8,
        tp=2,
        sp=True,
        pp=2,
        vpp=2,
        cp=2,
        recompute="full",
        micro_batch_size=2,
        **OVERLAP,
        tier="slow",
    ),
    # InternVL and Qwen2.5-VL, under the released names unless they have those in memory
    *(
        case(model, 2, **options, tier="slow" if (m + n) % 2 else None)
        for m, model in enumerate(("internvl", "qwen2_5_vl-tied-flat"))
        for n, options in enumerate(
            ({"tp": 2}, {"pp": 2, "recompute": "selective"}, {"cp": 2, "micro_batch_size": 1, **OVERLAP})
        )
    ),
    case("internvl-moe-separate", 4, tp=2, sp=True, ep=2, recompute="full", tier="slow"),
    case("internvl-tied-memory", 2, images=(2, 0), **OVERLAP),
    case("qwen2_5_vl-tied-flat", 4, tp=2, sp=True, cp=2, recompute="full", tier="slow"),
    case("qwen2_5_vl-memory", 2, images=(2, 0), **OVERLAP),
]


@pytest.fixture(scope="module")
def expected(checkpoint, tmp_path_factory):
    @functools.cache
    def compute(model, images, frozen):
        folder = tmp_path_factory.mktemp("rows")
        pairs = rows.pairs(folder, images if models.sees_images(model) else [0] * len(images))
        policy, reference = oracle.load_model(checkpoint(model, drift=0.1)), oracle.load_model(checkpoint(model))
        for name, parameter in policy.named_parameters():
            if not is_trained(name, dict.fromkeys(frozen, True)):  # what is frozen has not moved
                parameter.data = reference.get_parameter(name).data
        values = oracle.mpo(policy, reference, oracle.load_processor(checkpoint(model)), pairs)
        return (
            rows.write_jsonl(folder / "pairs.jsonl", pairs),
            values,
            models.stored_form(model, oracle.gradients(policy)),
        )

    return compute


def is_trained(name, options):
    if options.get("train_only_attention"):
        return "self_attn" in name and "o_proj" not in name
    if "merger" in name or "connector" in name or "projector" in name:
        return not options.get("freeze_vision_projection")
    return not options.get("freeze_vision_model" if "visual" in name or "vision" in name else "freeze_language_model")


@pytest.mark.parametrize(("model", "ranks", "images", "options"), CASES)
def test_every_gradient_matches_transformers(model, ranks, images, options, checkpoint, expected):
    check_gradients(runs.one_step, model, ranks, images, options, checkpoint, expected)


def _step_on_triton(*arguments):
    from megatron_mpo.kernels import backends

    backends.uses_triton = lambda _: True
    return runs.one_step(*arguments)


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl_moe", 1, {}),
        ("qwen3_vl-tied", 2, {"tp": 2, "sp": True, "recompute": "selective"}),
        ("qwen2_5_vl-tied-flat", 2, {"cp": 2, "recompute": "full"}),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_every_gradient_matches_on_the_gpus_fused_layers_in_tritons_interpreter(
    model, ranks, options, checkpoint, expected
):
    check_gradients(_step_on_triton, model, ranks, (1, 0), options, checkpoint, expected)


def check_gradients(step, model, ranks, images, options, checkpoint, expected):
    data, values, gradients = expected(
        model, images, tuple(each for each in options if each.startswith(("freeze", "train")))
    )
    gradients = {name: gradient for name, gradient in gradients.items() if is_trained(name, options)}
    cfg = runs.gradient_config(checkpoint(model), data, len(images), **options)

    results = on_ranks(ranks, step, cfg, checkpoint(model, drift=0.1))

    assert abs(values["rewards/chosen"]) + abs(values["rewards/rejected"]) > 0.01, "the policy must have moved"
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item()
    for actual, _ in results:
        assert {name: actual[name] for name in values} == pytest.approx(values, rel=TOLERANCE, abs=REWARD_ROUNDING)
        assert actual["grad_norm"] == pytest.approx(norm, rel=TOLERANCE)
    errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
    print(f"largest relative error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}
