"""The planner's counts against models that are really built, and its activations against tensors really saved."""

import dataclasses
import gc
import json
import math
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

import megatron_mpo
from benchmarks import workloads
from benchmarks.stepping import open_stepper
from megatron_mpo import recipes
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.cli import main
from megatron_mpo.compat import CPU
from megatron_mpo.compat.huggingface import auto_class, read_config
from megatron_mpo.config.gpus import GIB, GPUS
from megatron_mpo.jobs.plan import activations, online
from megatron_mpo.jobs.plan.estimate import Estimate
from megatron_mpo.jobs.plan.parameters import count_parameters
from megatron_mpo.jobs.plan.search import configs_by_name, planned_platform
from megatron_mpo.jobs.plan.timing import FAST, attention_rate, gemm_seconds, pipeline_seconds
from megatron_mpo.jobs.plan.workload import assumed_workload
from megatron_mpo.jobs.to_mla import Sizes
from megatron_mpo.models.families import read_model
from megatron_mpo.recipes.released import GPU_COUNTS
from megatron_mpo.resolve.flops import FlopCount
from megatron_mpo.resolve.resolved import resolve
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

SIZES = sorted({name.removesuffix("_mpo") for name in GPU_COUNTS if re.fullmatch("qwen3_vl_.*_mpo", name)})


def resolved(name, gpus=None, **options):
    cfg = getattr(recipes, f"{name}_config")()
    runs.override(cfg, {runs.SHORT_NAMES.get(key, key): value for key, value in options.items()})
    with configs_by_name() as files:
        if teacher := cfg.checkpoint.teacher_checkpoint:
            cfg.checkpoint.pretrained_checkpoint = as_converted(files(teacher))
        return resolve(cfg, planned_platform(cfg), world_size=gpus or GPU_COUNTS[name], find=files)


def estimate(config, example_tokens):
    return Estimate(config, assumed_workload(config, example_tokens))


def as_converted(source):
    """The config that to-mla would write by default, but for which pairs it keeps."""
    arch, config = read_model(source).arch, json.loads((source / "config.json").read_text())
    sizes = Sizes.of(read_model(source), pairs=None, rank=None, balance=None)
    config["model_type"] += "_mla"
    pairs = [[list(range(sizes.pairs))] * arch.kv_heads] * arch.layers
    config["text_config"] |= {"kv_lora_rank": sizes.rank, "mla_rope_pairs": pairs}
    (folder := source / "converted").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_every_recipe_fits_its_gpus():
    needed = {
        name: estimate(resolved(name), 1500).needed / GIB for name in GPU_COUNTS if "dpo" not in name
    }  # DPO has MPO's layouts
    assert {name: each for name, each in needed.items() if each > 80} == {}


@pytest.mark.parametrize(("gpus", "layers"), [(16, 36), (32, 16), (64, 4)])
def test_the_30b_fits_with_the_fewer_recomputed_layers_that_the_manual_gives(gpus, layers):
    options = {"tp": 2, "recompute_method": "block", "recompute_num_layers": layers}
    found = estimate(resolved("qwen3_vl_30b_a3b_mpo", gpus, **options), 1500)
    assert sum(map(found.config.spec.recomputes, range(48))) == layers and found.fits(79)


@pytest.mark.parametrize("size", SIZES)
def test_a_recipes_state_is_what_the_tensors_of_transformers_model_come_to(size):
    """By hand: 2 bytes of weight, 2 of reference and 4 of gradient for each copy, and 12 of Adam's state in all."""
    config = resolved(f"{size}_mpo")
    layout, expected = config.spec.layout, 0
    with torch.device("meta"):
        model = auto_class(config.model.config).from_config(config.model.config)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            shards = layout.expert * layout.expert_tensor
        else:
            is_whole = "visual" in name or parameter.ndim == 1 or name.endswith("mlp.gate.weight")
            shards = 1 if is_whole else layout.tensor
        states = 1 if shards > 1 else layout.tensor  # each tensor rank updates its own copy of what is not split
        expected += parameter.numel() * (8 * layout.world / layout.pipeline / shards + 12 * states)
    ranks = estimate(config, 1500).ranks
    planned = sum(rank.total - rank.activations for rank in ranks) * layout.world / layout.pipeline
    assert planned == pytest.approx(expected, rel=1e-6)


def _held_and_estimated(cfg):
    """The bytes of all the tensors that are alive after a step, and the planner's figure for them."""

    with open_stepper(cfg) as trainer:
        trainer.train_step(next(trainer.batches()))
        gc.collect()
        storages = [each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        config, world = trainer.context.config, trainer.context.world
        rank = estimate(config, 100).ranks[world.rank * config.spec.layout.pipeline // world.size]
        return sum(
            {each.data_ptr(): each.nbytes() for each in storages if each.data_ptr()}.values()
        ), rank.total - rank.activations


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl", 4, {"tp": 2, "precision": "bf16"}),
        ("qwen3_vl", 1, {"freeze_vision_model": True, "freeze_vision_projection": True}),
        ("smolvlm", 2, {"pp": 2, "freeze_vision_model": True}),
    ],
    ids=str,
)
def test_the_state_is_within_a_twentieth_of_the_tensors_that_a_run_holds(model, ranks, options, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, (0, 0)))
    for held, estimated in on_ranks(ranks, _held_and_estimated, runs.config(checkpoint(model), data, **options)):
        assert estimated == pytest.approx(held, rel=0.05)


def test_memory_is_for_the_longest_row_that_a_pack_allows():
    config = resolved("qwen3_vl_8b_mpo", micro_batch_size=1)
    typical, longest = (estimate(config, tokens).needed for tokens in (1500, 8192))
    assert typical == longest


def _built(name, rank):
    """The parameters of the real model on one of the recipe's ranks. Its memory is never touched."""
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from megatron_mpo.models.draft.model import DraftModel
    from megatron_mpo.models.draft.shape import draft_rules
    from megatron_mpo.models.lora.layers import AdaptedModel
    from megatron_mpo.models.model import Model
    from megatron_mpo.models.weights import WeightTable, weight_rules
    from megatron_mpo.resolve.lora import choose_adapter

    config = resolved(name)
    spec, layout = dataclasses.replace(config.spec, platform=CPU), config.spec.layout
    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=rank * layout.world // layout.pipeline, world_size=layout.world
    )
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        layout.virtual if layout.virtual > 1 else None,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=layout.expert_tensor,
        create_gloo_process_groups=False,
    )
    rules, is_frozen = weight_rules(spec.arch, {}), config.draft or config.cfg.peft.lora_rank
    model = policy = Model(spec, WeightTable(rules, {}, {}), trains=lambda key: config.trains(key) and not is_frozen)
    beside = model
    if teacher := config.teacher:
        beside = Model(
            dataclasses.replace(teacher, platform=CPU),
            WeightTable(weight_rules(teacher.arch, {}), {}, {}),
            trains=lambda key: False,
        )
    if config.draft:
        policy = DraftModel(spec, config.draft, WeightTable(draft_rules(config.draft), {}, {}), None)
    elif is_frozen:
        policy = AdaptedModel(model, choose_adapter(config.cfg.peft, spec.arch, rules, config.trains))
    held = [each for stage in policy.stages for each in stage.parameters()]
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
    return (
        sum(each.numel() for each in held),
        sum(each.numel() for each in held if each.requires_grad),
        0 if "lora" in name else sum(each.numel() for stage in beside.stages for each in stage.parameters()),
    )


def _planned_and_built(names):
    found = []
    for name in names:
        config = resolved(name)
        for rank in range(config.spec.layout.pipeline):
            counts, beside = count_parameters(config, rank)
            found.append((name, (counts.total, counts.dense + counts.experts, beside), _built(name, rank)))
    return found


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow_after(2)
def test_parameter_counts_are_those_of_the_model_built_for_each_rank(size):
    names = [name for name in GPU_COUNTS if re.match(f"{size}_(?!dpo|sft)", name)]  # those two have MPO's layouts
    for name, planned, built in on_ranks(1, _planned_and_built, names)[0]:
        assert planned == built, name

    alone = resolved(f"{size}_mpo", 1, tp=1, pp=1, ep=1)
    with configs_by_name() as files, torch.device("meta"):
        config = read_config(files(alone.cfg.checkpoint.pretrained_checkpoint))
        assert count_parameters(alone, 0)[0].total == auto_class(config).from_config(config).num_parameters()


def _saved_and_estimated(cfg):

    with open_stepper(cfg) as trainer:
        ((micro_batch,), (stage,)), saved = (next(trainer.batches()).micro_batches, trainer.policy.stages), {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            kept = stage.train()(micro_batch).scores()
        for parameter in stage.parameters():
            saved.pop(parameter.untyped_storage().data_ptr(), None)
        config, image_tokens = trainer.context.config, 0
        if micro_batch.media:
            image_tokens = sum(map(trainer.context.preprocessor.media.feature_tokens, micro_batch.media.grids))
        shape = activations.MicroBatchShape(
            len(micro_batch.tokens), image_tokens, len(micro_batch.labels), len(kept.lengths)
        )
        return sum(saved.values()), activations.stage_bytes(
            config.spec, 0, shape, trained_vision=FlopCount(config).trained_vision_parts
        )


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl", 1, {}),
        ("qwen3_vl", 1, {"precision": "bf16", "freeze_vision_model": True}),
        ("qwen3_vl", 1, {"recompute": "selective"}),
        ("qwen3_vl", 1, {"recompute": "full"}),
        ("qwen3_vl", 4, {"tp": 2, "sp": True, "cp": 2}),
        ("qwen3_vl_moe", 2, {"tp": 2, "ep": 2}),
        ("qwen3_vl-mla", 1, {}),
        ("smolvlm", 1, {}),
        ("smolvlm", 2, {"tp": 2, "recompute": "full"}),
        ("idefics3", 1, {"freeze_vision_model": True}),
        ("llama", 2, {"tp": 2}),
        ("deepseek_v3", 1, {}),
    ],
    ids=str,
)
@pytest.mark.slow_after(4)
def test_activations_are_within_a_fifth_of_the_tensors_saved(model, ranks, options, checkpoint, tmp_path):
    data = rows.write_jsonl(
        tmp_path / "a.jsonl", rows.pairs(tmp_path, (2, 1, 3, 2) if models.sees_images(model) else (0,) * 4)
    )
    saved, estimated = map(
        sum, zip(*on_ranks(ranks, _saved_and_estimated, runs.config(checkpoint(model), data, **options)), strict=True)
    )
    print(f"estimate over measured: {estimated / saved:.3f}")
    assert estimated == pytest.approx(saved, rel=0.2)


def test_the_state_and_the_bubble_are_the_textbooks():
    found = estimate(resolved("qwen3_vl_8b_mpo", 16, tp=1, pp=4, vpp=2, seq_length=4096), 2048)
    for rank in found.ranks:
        sizes = rank.weights, rank.gradients, rank.optimizer, rank.reference
        assert [size / rank.parameters for size in sizes] == [2, 4, 12 / 4, 2]
    assert found.micro_batches == 32  # 64 pairs on each data rank, two in a pack
    assert 1 - 32 / pipeline_seconds([1] * 4, micro_batches=32, virtual=2) == pytest.approx(3 / (2 * 32 + 3))
    assert found.step_times(GPUS["H100"])[0].bubble > 3 / (2 * 32 + 3), "uneven stages add to it"


def test_fp8_adds_three_bytes_for_each_weight_of_the_decoders_matrices():
    """The policy's FP8 copy and its transpose, and the reference's copy."""
    bf16, fp8 = (estimate(resolved("qwen3_vl_8b_mpo", tp=4, precision=each), 1500).ranks[0] for each in ("bf16", "fp8"))
    assert fp8.total - bf16.total == pytest.approx(3 * 36 * 4096 * (4096 + 2048 + 4096 + 3 * 12288) / 4)


@pytest.mark.parametrize("seq_length", [workloads.GPU_SEQ_LENGTH, 7040])
def test_the_gpu_checks_steps_fit_on_one_gpu(seq_length):
    assert estimate(resolved("qwen3_vl_2b_mpo", 1, seq_length=seq_length, global_batch_size=32), 1000).fits(79)


def test_a_steps_time_is_its_flops_at_a_plausible_rate_and_follows_the_gpu():
    """By hand: 8 FLOPs for each of the decoder's 6.9B weights and each token, and a quarter more for the rest."""
    long = {"tp": 2, "cp": 2, "seq_length": 16_384}  # so that the host keeps up
    found = estimate(resolved("qwen3_vl_8b_mpo", flash_attention_impl="FA4", **long), 1500)
    times = {name: [time.seconds for time in found.step_times(gpu)] for name, gpu in GPUS.items()}
    at_peak = 1.25 * 8 * 6.9e9 * 256 * 1500 / 8 / 989e12
    assert at_peak / 0.6 < times["H100"][0] < at_peak / 0.4 < times["H100"][1] < at_peak / 0.2
    assert sorted(times, key=times.get) == ["B200", "H200", "H100", "A100"]
    on_fa2 = estimate(resolved("qwen3_vl_8b_mpo", flash_attention_impl="FA2", **long), 1500)
    assert on_fa2.step_times(GPUS["H100"])[0].seconds > 1.05 * times["H100"][0]
    assert on_fa2.step_times(GPUS["A100"])[0].seconds == times["A100"][0], "FA4 does not train on an A100"


def test_short_micro_batches_take_the_hosts_time_on_any_gpu():
    """By hand: 32 micro-batches through 28 layers, with 14 launches in each of four passes' worth, of 75 µs each."""
    found = estimate(resolved("qwen3_vl_2b_mpo", micro_batch_size=1, freeze_vision_model=True), 500)
    for gpu in ("H100", "B200"):
        assert found.step_times(GPUS[gpu])[0].seconds == pytest.approx(32 * 28 * 14 * 4 * 75e-6, rel=0.1)


# TFLOP/s on an H100 at 512, 1k, 2k and 16k tokens, from the figures of arXiv:2407.08608.
PUBLISHED_ATTENTION = [
    ("FA2", 128, False, False, (309, 350, 362, 370)),
    ("FA2", 128, False, True, (214, 260, 291, 322)),
    ("FA2", 64, False, False, (282, 306, 318, 324)),
    ("FA2", 64, True, False, (180, 229, 262, 299)),
    ("FA2", 64, False, True, (198, 238, 264)),
    ("FA2", 256, True, False, (208, 251, 278, 298)),
    ("FA3", 128, False, False, (467, 565, 625, 648)),
    ("FA3", 128, False, True, (316, 424, 501, 561)),
    ("FA3", 64, False, False, (333, 392, 460, 497)),
    ("FA3", 64, True, False, (197, 265, 371, 473)),
    ("FA3", 64, False, True, (272, 363, 422)),
    ("FA3", 256, False, False, (482, 639, 707, 756)),
    ("FA3", 256, True, False, (286, 427, 537, 642)),
]


@pytest.mark.parametrize(("version", "size", "causal", "backward", "published"), PUBLISHED_ATTENTION)
def test_attention_has_the_published_rates(version, size, causal, backward, published):
    shape = {"head_size": size, "causal": causal, "backward": backward}
    keys = (length / 2 if causal else length for length in (512, 1024, 2048, 16_384)[: len(published)])
    assert [attention_rate(version, keys=each, **shape) / 1e12 for each in keys] == pytest.approx(published, rel=0.1)


def test_a_gemm_is_slower_the_shallower_and_the_smaller_it_is():
    shapes = (8192, 8192, 8192), (8192, 8192, 512), (1024, 1024, 512), (1024, 3, 512)
    rates = [2 * math.prod(shape) / gemm_seconds(*shape) for shape in shapes]
    assert rates == sorted(rates, reverse=True) and rates[0] < 798e12, "an H100's measured burst at the first shape"


def test_weights_that_train_whole_beside_an_adapter_have_state_and_a_reference():
    plain, whole = (
        estimate(resolved("qwen3_vl_8b_mpo_lora", **each), 1500).ranks[0]
        for each in ({}, {"modules_to_save": "lm_head"})
    )
    added = [getattr(whole, name) - getattr(plain, name) for name in ("weights", "gradients", "optimizer", "reference")]
    assert added == [size * 4096 * 151_936 for size in (0, 4, 12, 2)]


def test_a_recipes_overlap_gives_way_to_the_users_choice():
    options = resolved("qwen3_vl_8b_mpo", overlap_grad_reduce=False).cfg.optimizer
    assert not (options.overlap_grad_reduce or options.overlap_param_gather)


def test_the_plan_takes_its_lengths_and_its_steps_from_the_data(checkpoint, tmp_path, capsys):
    pairs, processor = rows.pairs(tmp_path, (1, 0, 2, 1, 0)), oracle.load_processor(checkpoint())
    lengths = [
        oracle.encode(processor, pair, side)[0]["input_ids"].shape[1] - 1
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    options = ["--data-path", rows.write_jsonl(tmp_path / "a.jsonl", pairs), "--global-batch-size", 2, "--epochs", 3]
    main(["plan", *map(str, ["--pretrained-checkpoint", checkpoint(), "--gpus", 2, "--no-share-prompt", *options])])
    report = capsys.readouterr().out
    assert f"from 5 of your 5 examples, which compute {sum(lengths) / 5:,.0f} tokens each" in report
    assert "GPU-hours for 9 steps" in report and all(name in report for name in ("A100", "H100", "H200", "B200"))


@pytest.mark.slow
def test_a_suggested_layout_fits_in_a_dry_run(capsys):
    common = ["--recipe", "qwen3_vl_30b_a3b_mpo", "--gpus", "32", "--gpu-memory-gb", "48"]
    main(["train", "--dry-run", *common, "--expert-model-parallel-size", "2"])
    assert "It does not fit" in capsys.readouterr().out
    main(["plan", *common, "--context-parallel-size", "1"])
    suggestion = capsys.readouterr().out.splitlines()
    main(["train", "--dry-run", *common, *suggestion[1].split()])
    assert capsys.readouterr().out.splitlines()[-1] == f"# {suggestion[-1]}" and "It fits" in suggestion[-1]
    with pytest.raises(SystemExit, match="No layout fits"):
        main(["plan", "--pretrained-checkpoint", "Qwen/Qwen3-VL-32B-Instruct", "--gpus", "2"])


def test_a_run_that_samples_by_itself_needs_room_for_the_whole_model():
    options = {"on_policy": True, "rewards": ["answer"]}
    alone = estimate(resolved("qwen3_vl_32b_mpo", **options), 1500)
    with torch.device("meta"):
        config = alone.config.model.config
        weights = 2 * auto_class(config).from_config(config).num_parameters()
    text, prompt = config.text_config, alone.workload.example.tokens - alone.workload.example.labels
    cache = 32 * (prompt + 1024) * text.num_hidden_layers * 2 * text.num_key_value_heads * text.head_dim * 2
    assert alone.sampler == pytest.approx(weights + cache) and not alone.fits(80)
    served = resolved("qwen3_vl_32b_mpo", server="http://127.0.0.1:1/v1", save="run", **options)
    assert estimate(served, 1500).sampler == 0


def test_each_rank_holds_all_of_a_reward_model_unless_it_is_served(checkpoint, tmp_path):
    config = read_config(checkpoint("qwen3"))
    config.num_labels, config.architectures = 1, ["Qwen3ForSequenceClassification"]
    config.save_pretrained(tmp_path)
    parameters = transformers.Qwen3ForSequenceClassification(config).num_parameters()

    def totals(**options):
        options |= {"pretrained_checkpoint": "Qwen/Qwen3-VL-8B-Instruct", "tp": 2, "pp": 2}
        return [rank.total for rank in estimate(resolved("grpo_online", 8, **options), 1000).ranks]

    without = totals(rewards=["answer"])
    assert totals(rewards=["model"], reward_model="http://127.0.0.1:1/v1") == without
    local = totals(rewards=["model"], reward_model=str(tmp_path))
    assert [a - b for a, b in zip(local, without, strict=True)] == [pytest.approx(2 * parameters)] * 2


def test_an_online_plan_counts_both_phases_and_divides_the_gpus():
    def plan(**options):
        options |= {"pretrained_checkpoint": "Qwen/Qwen3-VL-8B-Instruct", "tp": 4, "max_new_tokens": 4096}
        config = resolved("grpo_online", 8, **options)
        return Estimate(config, assumed_workload(config, 1000, 1000))

    served = {"server": "http://host:8000/v1", "weight_sync_dir": "."}
    apart, shared, gpu = plan(**served), plan(server_sleep=True, **served), GPUS["H100"]
    weights, token = 2 * 8.767e9, 2 * 2 * 36 * 8 * 128  # in bf16, by the model card and the config
    assert (apart.model_bytes, apart.cache_bytes) == (pytest.approx(weights, rel=1e-3), token)
    assert shared.sampler == pytest.approx(3 * GIB + (weights + 32 * 5096 * token) / 8, rel=1e-3)
    assert apart.sampler == 0 and shared.needed > apart.needed + 3 * GIB

    one, fast = online.Replicas(1, 1, 72 * GIB), online.Round(apart, gpu, FAST)
    batch = fast.at_once(one)
    assert batch == int((69 * GIB - apart.model_bytes) / token / (1000 / 8 + 1000))
    least = 512 * 1000 / batch * (weights + batch * 1500 * token) / gpu.memory_bandwidth  # to read weights and keys
    assert least < fast.sampling(one, waits=False) < 1.5 * least < 1.5 * fast.sampling(one, waits=True)
    lines = list(online.describe_sampling(apart, gpu, 80))
    assert re.search(r"cheapest with \d+ GPUs for --server beside these 8: \d+ replica", lines[-2])
    assert 0 < float(lines[-1].split()[-1].rstrip(".")) < 1 - apart.between_steps / (80 * GIB)


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "freeze_vision_model": True}])
@pytest.mark.slow_after(1)
def test_a_checkpoint_has_the_size_that_is_planned(options, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, (1, 0)))
    source = checkpoint(dtype=torch.bfloat16) if options else checkpoint()
    cfg = runs.config(source, data, global_batch_size=2, train_iters=1, save=tmp_path / "run", **options)
    on_ranks(1, megatron_mpo.train, cfg)
    stored = DistributedStore(tmp_path / "run/iter_0000001")
    metadata = dcp.FileSystemReader(stored.path).read_metadata().state_dict_metadata.values()
    size = sum(x.size.numel() * x.properties.dtype.itemsize for x in metadata if hasattr(x, "size"))
    config = resolve(cfg, CPU, world_size=2)
    assert Estimate(config, assumed_workload(config, None, None)).checkpoint_bytes == pytest.approx(size, rel=0.02)


@pytest.mark.slow
def test_a_recipe_on_other_gpus_says_that_a_better_layout_exists(capsys):
    main(["train", "--recipe", "qwen3_vl_30b_a3b_mpo", "--dry-run", "--gpus", "64"])
    flags = capsys.readouterr().out.partition("A better layout exists")[2].partition("Add: ")[2].split()
    main(["train", "--recipe", "qwen3_vl_30b_a3b_mpo", "--dry-run", "--gpus", "64", *flags])
    assert flags and "A better layout" not in capsys.readouterr().out
