"""A run measures itself: its FLOPs against torch's counter, its other speed metrics, --profile and --mock-data."""

import gzip
import json
import threading
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megatron_mpo
from benchmarks.stepping import open_stepper
from megatron_mpo import UserError
from megatron_mpo.config.gpus import GPUS, known_gpu
from tests.support import models, rows, runs
from tests.support.ranks import on_ranks

aten = torch.ops.aten


def _counted_and_claimed(cfg):
    """The counter cannot see the C++ attention. It is told the sizes of the two GEMMs that it does not know."""

    from megatron_mpo.resolve.flops import FlopCount

    def grouped(left, right, *_, **__):
        return 2 * left[0] * left[1] * right[-1]

    with (
        open_stepper(cfg) as trainer,
        FlopCounterMode(display=False, custom_mapping={aten._grouped_mm: grouped}) as counter,
    ):
        trainer.train_step(batch := next(trainer.batches()))
        counted = {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}
        return counted, FlopCount(trainer.context.config)(batch.load)


@pytest.mark.parametrize(
    ("model", "options", "tolerance"),
    [
        ("qwen3_vl", {}, 1e-9),
        ("qwen3_vl_moe", {"recipe": "sft", "freeze_vision_model": True}, 0.01),
        ("deepseek_v3", {"share_prompt": False}, 1e-9),
        ("smolvlm", {"freeze_language_model": True}, 0.01),
    ],
    ids=str,
)
def test_the_gemms_flops_are_those_of_torchs_counter(model, options, tolerance, checkpoint, tmp_path):
    data = rows.write_jsonl(
        tmp_path / "a.jsonl", rows.pairs(tmp_path, (1, 0, 2) if models.sees_images(model) else (0, 0))
    )
    counted, claimed = on_ranks(1, _counted_and_claimed, runs.config(checkpoint(model), data, **options))[0]
    assert claimed.gemm == pytest.approx(sum(counted.values()), rel=tolerance), counted


def _train_slowly(cfg):
    """Each image takes 50 ms to decode."""

    from megatron_mpo.data.batching.loader import Loader
    from megatron_mpo.resolve.flops import FlopCount

    decode = Loader._decode
    Loader._decode = lambda *args: (time.sleep(0.05), decode(*args))[1]
    megatron_mpo.train(cfg)
    cfg.checkpoint.save, cfg.profiling = None, type(cfg.profiling)()
    with open_stepper(cfg) as trainer:
        return FlopCount(trainer.context.config)(next(trainer.batches()).load).total


def test_a_run_on_mock_data_logs_its_speed_and_writes_its_profile(checkpoint, tmp_path):
    profile = {"profile": True, "profile_step_start": 1, "profile_step_end": 2, "profile_ranks": [1]}
    options = {"mock_data": True, "seq_length": 256, "global_batch_size": 4, "train_iters": 3, "save": tmp_path}
    flops = on_ranks(2, _train_slowly, runs.config(checkpoint(), [], **options, **profile))[0]

    first, *_ = lines = runs.steps_of(tmp_path)
    assert len(lines) == 3 and "mfu" not in first
    assert first["tflops"] == pytest.approx(flops / 2 / first["step_seconds"] / 1e12)
    assert 2 * 0.05 < first["data_wait_seconds"] < first["step_seconds"]
    assert 0.1 < first["peak_memory_gb"] < 4
    assert [path.name for path in (tmp_path / "profile").iterdir()] == ["rank-1.json.gz"]
    events = json.loads(gzip.decompress((tmp_path / "profile/rank-1.json.gz").read_bytes()))["traceEvents"]
    assert [each["name"] for each in events if each["name"].startswith("ProfilerStep")] == ["ProfilerStep#1"]


@pytest.mark.parametrize(("model", "recipe"), [("qwen3", "grpo"), ("smolvlm", "kto"), ("qwen3_vl", "sft")])
def test_mock_data_suits_each_kind_of_example(model, recipe, checkpoint):
    cfg = runs.config(checkpoint(model), [], recipe, mock_data=True, seq_length=1024, global_batch_size=2)
    data = runs.open_and_close(cfg).data
    assert (len(data.train), len(data.bad), len(data.too_long)) == (32, 0, 0)


@pytest.mark.parametrize("options", [{"share_prompt": False}, {"engine": "transformers"}])
def test_mock_pairs_fit_when_each_response_has_its_own_copy_of_the_prompt(options, checkpoint):
    cfg = runs.config(checkpoint(), [], mock_data=True, seq_length=512, global_batch_size=2, **options)
    data = runs.open_and_close(cfg).data
    assert (len(data.train), len(data.too_long)) == (32, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mock_data": True, "data_path": __file__}, "--mock-data makes its own"),
        ({"profile": True}, "under --save"),
        ({"profile": True, "save": "run", "profile_step_end": 3}, "must be above"),
        ({"profile": True, "save": "run", "profile_ranks": [1]}, "ranks are 0 to 0"),
        ({"recompute": "full", "recompute_method": "block"}, "needs --recompute-num-layers"),
        ({"recompute": "full", "recompute_num_layers": 2}, "each layer on its own"),
        ({"moe_router_fusion": True}, "needs Transformer Engine"),
        ({"flash_attention_impl": "FA3"}, "flash attention"),
        ({"overlap_p2p_comm": True}, "no virtual pipeline stages"),
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused(options, message, checkpoint):
    from megatron_mpo.compat import CPU
    from megatron_mpo.resolve.resolved import resolve

    with pytest.raises(UserError, match=message):
        resolve(runs.config(checkpoint("qwen3_vl_moe"), [], **options), CPU, world_size=1)


def _decoded_ahead(cfg):
    """How many images have been decoded while the first step is held, and how many once the second has been taken."""

    from megatron_mpo.data.batching.loader import Loader

    decode, decoded = Loader._decode, []
    Loader._decode = lambda *args: (decoded.append(args), decode(*args))[1]
    with open_stepper(cfg) as trainer:
        batches = trainer.batches()
        next(batches)
        time.sleep(0.5)
        ahead = len(decoded)
        second = next(batches)
        batches.close()  # the third step is still waiting for its turn
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("decode")]
        return ahead - 4, sum(len(each.media.pixels) for each in second.micro_batches)


def test_the_prefetch_stops_at_its_budget_and_the_step_still_gets_every_image(checkpoint):
    patches = 20 * 20  # of a mock image at this length, each of 1,536 float32 values
    options = {
        "mock_data": True,
        "seq_length": 256,
        "global_batch_size": 4,
        "prefetch_gb": 2.5 * patches * 6144 / 2**30,
    }
    assert on_ranks(1, _decoded_ahead, runs.config(checkpoint(), [], **options)) == [(2, 4)]


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA B200", "B200"),
        *((name, None) for name in ("NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GB200", "NVIDIA RTX A1000")),
    ],
)
def test_mfu_is_only_for_a_gpu_whose_peak_is_known(name, gpu):
    assert known_gpu(name) is GPUS.get(gpu)
