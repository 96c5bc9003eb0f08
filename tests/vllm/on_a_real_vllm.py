"""`make test-vllm`: what this package writes, served by a real vLLM, against transformers. It prints the gaps."""

import base64
import io
import itertools
import json
import re
import shutil
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from benchmarks.stepping import open_stepper
from examples import online as example
from megatron_mpo import train
from megatron_mpo.cli import main
from megatron_mpo.data.chat.tool_calls import CallParser
from megatron_mpo.data.chat.transcript import turns_of
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE
from megatron_mpo.records import ExampleKind
from megatron_mpo.rollout.client import Completion
from megatron_mpo.rollout.hf_model import response_logits
from megatron_mpo.rollout.weight_senders import DiskSender
from tests.support import episodes, models, online, oracle, qwen3_5, rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading
from tests.vllm.serving import ENGINE, Vllm, run_in_vllm

pytestmark = pytest.mark.timeout(1800)
TOLERANCE = 1e-3  # of a token's log-prob, in fp32
BF16_TOLERANCE = 0.1
LIVE = "router_replay/live_differs"
IN_BF16 = "qwen3_5"  # vLLM's CPU kernel for the delta net takes no other type
FAST = {"lr": 3e-3, "lr_warmup_iters": 0, "lr_decay_style": "constant", "global_batch_size": 4}
RUNNER_V2 = {
    "TRITON_INTERPRET": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "path": [Path(__file__).parent / "triton_on_cpu"],
}
ANSWERS = ["the shape is red and round", "a small blue square is left of the large", "green", "what is in the colour"]
FAMILIES = ["qwen3_vl", "qwen2_5_vl", "internvl", "smolvlm", "idefics3", "qwen3_5-dense", "llama", "qwen2", "qwen3"]
FAMILIES += ["llama-mla", "qwen2-mla", "qwen3_moe-separate", "internvl-moe-separate", "deepseek_v3-separate"]
FAMILIES += ["qwen3_vl_moe-released", "qwen3_5-moe"]


def checksum(text, row):
    return sum(text.encode()) % 17


def command(*words):
    on_ranks(1, main, [str(word) for word in words], timeout=600)


def trained(source, data, recipe, **options):
    on_ranks(1, train, runs.config(source, data, recipe, **FAST | options), timeout=1200)


def tiny(folder, name):
    """With sizes that vLLM's kernels take."""
    sizes = {"head_dim": 64, "hidden_size": 64, "intermediate_size": 96}
    if name.startswith("qwen3_5"):
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
        with mock.patch.dict(qwen3_5.TEXT, sizes), mock.patch.dict(qwen3_5.MOE, moe_intermediate_size=32):
            return qwen3_5.save(folder, name)
    if name.startswith(("qwen2", "internvl")):  # vLLM's Qwen2 takes no head_dim
        sizes |= {"head_dim": 32, "num_attention_heads": 2}
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    with mock.patch.dict(models.TEXT, sizes, num_hidden_layers=5), mock.patch.dict(models.DEEPSEEK, latent):
        config = models.config_of(name)
    if name == "qwen2_5_vl":
        config.vision_config.intermediate_size = 48
        config.text_config.rope_parameters["mrope_section"] = [4, 6, 6]
    # The released files have these settings, for which vLLM has other defaults than transformers.
    if name.startswith("qwen3_vl_moe-released"):
        config.text_config.norm_topk_prob = True
    if name.startswith("deepseek"):
        config.topk_method, config.scoring_func = "noaux_tc", "sigmoid"
        config.rms_norm_eps = 1e-6  # in transformers, the latents' norms have this whatever the config says
    with mock.patch.object(models, "config_of", return_value=config):
        models.save(folder, name)
    if name == "qwen2_5_vl":
        path, colours = folder / "preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.3] * 3}
        path.write_text(json.dumps(json.loads(path.read_text()) | colours))
    return folder


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pairs with no image, one and two. No image needs resizing, which Pillow and torchvision do differently."""
    folder, pairs = tmp_path_factory.mktemp("data"), []
    for number, sizes in enumerate([[(64, 96)], [], [(96, 32), (64, 64)], [(128, 64)]]):
        images = [str(rows.noise_image(folder / f"{number}-{n}.png", size, number)) for n, size in enumerate(sizes)]
        sides = {"chosen": [rows.assistant(ANSWERS[number])], "rejected": [rows.assistant("blue")]}
        pairs.append({"prompt": [rows.user(f"which {rows.WORDS[number]}", len(images))], "images": images, **sides})
    return rows.write_jsonl(folder / "pairs.jsonl", pairs)


def sample(server, files, data, output, *options):
    paths = "--pretrained-checkpoint", files, "--data-path", data, "--output", output
    command("sample-rollouts", *paths, "--server", server.url, "--num-workers", 1, *options)
    return rows.read_jsonl(output)


def keeps_logprobs(server, files, data, folder):
    """Whether `sample-rollouts` finds that the server's log-probs suit training, under each option."""
    options = ("-n", 1, "--max-new-tokens", 8)
    return {
        flag: "logprobs" in sample(server, files, data, folder / flag.strip("-"), *options, flag, 0.8)[0]["rollouts"][0]
        for flag in ("--temperature", "--top-p")
    }


@torch.no_grad()
def scored(model, files, record, rollout):
    """A rollout's tokens, and transformers' log-probs [tokens, vocabulary]. It is cut at any token for an image."""
    processor = oracle.load_processor(files)
    inputs, start = oracle.encode(processor, record, "chosen")
    tokens = rollout["token_ids"]
    media = [
        place for place, token in enumerate(tokens) if token in (processor.image_token_id, processor.video_token_id)
    ]
    tokens = torch.tensor(tokens[: min(media, default=len(tokens))]).long()
    inputs["input_ids"] = torch.cat([inputs["input_ids"][0, :start], tokens])[None]
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == processor.image_token_id).long()
    del inputs["attention_mask"]
    return tokens, model(**inputs).logits[0, start - 1 : -1].log_softmax(1)


def gap(what, model, files, records):
    differences = []
    for record in records:
        for rollout in record["rollouts"]:
            tokens, logprobs = scored(model, files, record, rollout)
            differences.append(
                logprobs.gather(1, tokens[:, None])[:, 0] - torch.tensor(rollout["logprobs"][: len(tokens)])
            )
    differences = torch.cat(differences).abs()
    print(f"GAP {what}: at most {differences.max():.1e} over {len(differences)} tokens")
    return float(differences.max())


@torch.no_grad()
def logprobs_of(model, inputs, tokens):
    """transformers' log-probs of `tokens` after the prompt in `inputs`."""
    inputs = {name: each for name, each in inputs.items() if name != "attention_mask"}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], dim=1)
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(tokens) - 1))
    return model(**inputs).logits[0, -len(tokens) :].log_softmax(1)[range(len(tokens)), tokens]


def train_default_adapter(folder, name):
    """Write what generate.py reads. Returns the prompt, as transformers makes it with the adapter's files."""
    source, adapter, served = tiny(folder / "source", name.removesuffix("-mla")), folder / "adapter", folder / "served"
    has_images = models.sees_images(name) or name.startswith("qwen3_5")
    images = [str(rows.noise_image(folder / "large.png", (256, 256)))] if has_images else []
    row = {"prompt": [rows.user("which colour", len(images))], "images": images, "chosen": [rows.assistant(ANSWERS[1])]}
    data = rows.write_jsonl(folder / "pair.jsonl", [row | {"rejected": [rows.assistant("blue")]}])
    if name.endswith("-mla"):
        paths = "--hf-path", source, "--data-path", data, "--output", (source := folder / "mla")
        command("convert-checkpoint", "to-mla", *paths, "--kv-lora-rank", 16, "--rope-pairs", 4, "--num-workers", 1)
    limits = {"max_pixels": 64 * 64} if images else {}
    trained(source, data, "sft", train_iters=3, lora_rank=4, export_adapter=adapter, **limits)
    shutil.copytree(source, served)
    for path in adapter.glob("*processor_config.json"):
        shutil.copy(path, served)

    content = "which colour"
    if images:
        url = f"data:image/png;base64,{base64.b64encode(Path(images[0]).read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": content}]
    request = {"messages": [{"role": "user", "content": content}], "engine": ENGINE}
    if name.startswith(IN_BF16):
        request["engine"] = ENGINE | {"dtype": "bfloat16"}
    if name.startswith("deepseek"):  # the back end for AMX takes no fp32
        request["engine"] = ENGINE | {"attention_backend": "CPU_MLA"}
    request["chat"] = {"chat_template_content_format": "openai" if images else "string"}
    (folder / "request.json").write_text(json.dumps(request))
    inputs, length = oracle.encode(oracle.load_processor(served), row, "chosen")
    assert not images or length < oracle.encode(oracle.load_processor(source), row, "chosen")[1]
    return {key: each[:, :length] if key.endswith("_ids") else each for key, each in inputs.items()}


@pytest.fixture(scope="module")
def answered(request, tmp_path_factory):
    """The folder of the families that are selected, with vLLM's answers in it, and each one's prompt."""
    root = tmp_path_factory.mktemp("families")
    names = [item.callspec.params["family"] for item in request.session.items if "answered" in item.fixturenames]
    prompts = {name: train_default_adapter(root / name, name) for name in names}
    run_in_vllm(root, Path(__file__).parent / "generate.py", *(root / name for name in names))
    return root, prompts


@pytest.mark.parametrize("family", FAMILIES)
def test_a_default_adapter_is_applied_whole_and_with_the_pixel_limits_of_training(family, answered):
    folder, inputs = answered[0] / family, answered[1][family]
    assert (folder / "answers.json").exists(), f"see {answered[0] / 'vllm.log'}"
    answers, model = json.loads((folder / "answers.json").read_text()), oracle.load_model(folder / "served")

    def difference(model, name):
        prompt, tokens, found = answers[name]
        assert prompt == inputs["input_ids"][0].tolist()
        return float((logprobs_of(model, inputs, tokens) - torch.tensor(found)).abs().max())

    base, without = difference(model, "base"), difference(model, "adapter")
    model = peft.PeftModel.from_pretrained(model, folder / "adapter")
    for name, parameter in model.named_parameters():
        if ".experts." in name and ".lora_B." in name:  # see generate.py
            parameter.data.zero_()
    adapted = difference(model, "adapter")
    print(f"GAP {family}: base {base:.1e}, default adapter {adapted:.1e}, and {without:.1e} to the model without it")
    tolerance = BF16_TOLERANCE if family.startswith(IN_BF16) else TOLERANCE
    assert max(base, adapted) < tolerance < without / 10


def test_an_export_an_adapter_and_online_training(data, tmp_path):
    export, adapter, some = tmp_path / "export", tmp_path / "adapter", ("-n", 2, "--max-new-tokens", 8)
    trained(tiny(tmp_path / "source", "qwen3_vl"), data, "mpo", train_iters=1, export_hf=export)
    trained(export, data, "mpo", train_iters=3, lora_rank=4, lora_targets=["all-linear"], export_adapter=adapter)
    variables = {"ADAPTER": str(adapter), "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Vllm(export, tmp_path, "--logprobs-mode", "processed_logprobs", **variables) as server:
        first = oracle.load_model(export)
        assert gap("export", first, export, sample(server, export, data, tmp_path / "a", *some)) < TOLERANCE
        records = sample(server, export, data, tmp_path / "b", *some, "--served-model-name", "adapter")
        adapted = peft.PeftModel.from_pretrained(oracle.load_model(export), adapter)
        assert gap("adapter", adapted, export, records) < TOLERANCE < 0.1 < gap("without it", first, export, records)

        assert keeps_logprobs(server, export, data, tmp_path) == {"--temperature": True, "--top-p": False}

        def run_online(name, **options):
            options |= {"rewards": ["tests.vllm.on_a_real_vllm:checksum"], "num_generations": 4, "max_new_tokens": 8}
            options |= {"server": server.url, "save": tmp_path / name, "tensorboard": False, "temperature": 0.8}
            trained(export, data, "grpo_online", train_iters=5, **options)
            gaps = [line[LOGPROB_DIFFERENCE] for line in runs.steps_of(tmp_path / name)]
            print(f"GAP online, {name}: mean by step", *(f"{each:.1e}" for each in gaps))
            assert len(gaps) == 5 and max(gaps) < TOLERANCE

        def kill_after_step_2():
            metrics = tmp_path / "disk/metrics.jsonl"
            while not is_over.wait(0.05):
                if metrics.exists() and metrics.read_text().count("\n") >= 2:
                    server.kill()
                    server.start()
                    return

        run_online("lora", lora_rank=4)
        is_over, killer = threading.Event(), threading.Thread(target=kill_after_step_2)
        killer.start()
        try:
            run_online("disk")
        finally:
            is_over.set()
            killer.join()
        assert server.log.read_text().count("Application startup complete") == 2
        server.post("/update_weight_version", {"new_version": "default"})  # or sampling refuses the replaced weights
        assert gap("from the first weights", first, export, sample(server, export, data, tmp_path / "c", *some)) > 0.1


def _always_looking(function, *arguments):
    """On a rank. A random model writes no call, so one is read into each of its first two turns."""

    def parse(self, tokens, text, *, context, **_):
        done = self._chat.tokenizer.decode(context).count("</tool_response>")
        calls = [{"type": "function", "function": {"name": "look", "arguments": {"at": tokens[0] % 5}}}]
        return {"role": "assistant", "content": ""} | ({"tool_calls": calls} if done < 2 else {})

    with mock.patch.object(CallParser, "__call__", parse):
        return function(*arguments)


def test_episodes_with_images(data, tmp_path):
    model, output = online.terse(tiny(tmp_path / "source", "qwen3_vl"), tmp_path / "model"), tmp_path / "episodes.jsonl"
    sizes = "--max-model-len", 2048, "--max-num-batched-tokens", 2048, "--limit-mm-per-prompt", '{"image":4,"video":0}'
    options = {"tools": f"{episodes.HERE}:look", "rewards": f"{episodes.HERE}:checksum", "max_new_tokens": 300}
    with Vllm(model, tmp_path, "--enable-scale-out", *sizes) as server:
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        paths = "--pretrained-checkpoint", model, "--data-path", data, "--output", output, "--server", server.url
        line = ["sample-rollouts", *paths, *flags, "-n", 4, "--num-workers", 1]
        on_ranks(1, _always_looking, main, list(map(str, line)), timeout=600)
        options |= {"server": server.url, "save": tmp_path / "run", "num_generations": 2, "train_iters": 3}
        on_ranks(1, _always_looking, train, runs.config(model, data, "grpo_online", **FAST | options), timeout=1200)

    reading, policy, by_turn = (
        Reading(model, output, example_kind=ExampleKind.REWARDED),
        oracle.load_model(model),
        [[], [], []],
    )
    for sequence in itertools.chain(*reading.items):
        theirs = iter(sequence.rollouts[0].logprobs.tolist())
        for differences, (context, tokens) in zip(by_turn, turns_of(sequence), strict=False):
            with torch.no_grad():
                logprobs = response_logits(policy, context, reading.preprocessor, tokens).log_softmax(1)
            differences += [abs(logprobs[place, token].item() - next(theirs)) for place, token in enumerate(tokens)]
    steps = runs.steps_of(tmp_path / "run")
    print("GAP episodes, by turn:", *(f"at most {max(each):.1e} over {len(each)} tokens;" for each in by_turn))
    print("GAP episodes online: mean by step", *(f"{each[LOGPROB_DIFFERENCE]:.1e}" for each in steps))
    assert max(map(max, by_turn)) < TOLERANCE and max(map(max, by_turn[1:])) < 10 * max(by_turn[0])
    assert all(each[LOGPROB_DIFFERENCE] < TOLERANCE and each["tools/call_frequency"] > 1 for each in steps)


@pytest.mark.parametrize(("name", "rank", "cached"), [("qwen3_vl", 40, 128), ("qwen3_vl_moe", 100, 256)])
def test_an_mla_model(name, rank, cached, data, tmp_path):
    """The second is too wide to cache as a latent, and has experts as transformers 5 saves them."""
    model = served = tmp_path / "mla"
    paths = "--hf-path", tiny(tmp_path / "source", name), "--data-path", data, "--output", model
    command("convert-checkpoint", "to-mla", *paths, "--kv-lora-rank", rank, "--rope-pairs", 4, "--num-workers", 1)
    if "moe" in name:
        command("convert-checkpoint", "for-vllm", "--hf-path", model, "--output", served := tmp_path / "served")
    with Vllm(served, tmp_path) as server:
        records = sample(server, served, data, tmp_path / "a", "-n", 2, "--max-new-tokens", 8)
        assert keeps_logprobs(server, served, data, tmp_path) == {"--temperature": False, "--top-p": True}
    assert gap(f"MLA {name}", oracle.load_model(model), model, records) < TOLERANCE
    assert f"caches {cached} numbers" in server.log.read_text()


@pytest.mark.parametrize("recipe", ["dspark", "dflash"])
def test_a_draft(recipe, data, tmp_path):
    """The target learns its answers by heart. The draft half learns them, so that some proposals fail."""
    target, report = tmp_path / "target", tmp_path / "report.json"
    draft = served = tmp_path / "draft"
    trained(tiny(tmp_path / "source", "qwen3_vl"), data, "sft", train_iters=30, export_hf=target)
    shape = {"draft_num_layers": 1, "block_size": 3, "target_layer_ids": [1, 3]}
    trained(target, data, recipe, train_iters=5, **shape, export_hf=draft)
    if recipe == "dflash":
        command("convert-checkpoint", "for-vllm", "--hf-path", draft, "--output", served := tmp_path / "served")
    greedy = "--temperature", 0, "--max-new-tokens", 32
    paths = "--pretrained-checkpoint", target, "--draft", draft, "--data-path", data, "--output", report
    command("eval-draft", *paths, *greedy, "--num-workers", 1)

    speculation = json.dumps({"method": "dspark", "model": str(served), "num_speculative_tokens": 3})
    with Vllm(target, tmp_path, "--speculative-config", speculation, **RUNNER_V2) as server:
        records = sample(server, target, data, tmp_path / "a", "-n", 1, *greedy)
        time.sleep(1)  # the counters follow the replies
        with urllib.request.urlopen(server.url.replace("/v1", "/metrics")) as reply:
            metrics = reply.read().decode()
        (other := tmp_path / "plain").mkdir()
        with Vllm(target, other, **RUNNER_V2) as plain:
            servers = "--server", server.url, "--baseline-server", plain.url, "--concurrency-levels", 1, 2
            command("eval-draft", *paths[:2], "--data-path", data, *servers, *greedy, "--output", other / "r.json")
    for level in json.loads((other / "r.json").read_text())["levels"]:
        print(f"GAP served {recipe}: {level}")
        assert level["plain"]["tokens"] == level["speculative"]["tokens"] and 1 < level["accepted_length"] < 4
    model = oracle.load_model(target)
    for record in records:
        tokens, logprobs = scored(model, target, record, record["rollouts"][0])
        assert torch.equal(tokens, logprobs.argmax(1))

    def counted(name):
        return [round(float(each)) for each in re.findall(rf"(?m)^vllm:spec_decode_num_{name}_total\S* (\S+)", metrics)]

    (rounds,), accepted, ours = counted("drafts"), counted("accepted_tokens_per_pos"), json.loads(report.read_text())
    expected = [round(rate * ours["rounds"]) for rate in ours["acceptance_by_slot"]]
    print(f"GAP {recipe}: {rounds} rounds accept {accepted} by slot. eval-draft: {ours['rounds']} accept {expected}")
    assert (rounds, accepted) == (ours["rounds"], expected) and 0 < sum(accepted) < 3 * rounds


def test_a_served_reward_model_gives_the_scores_of_a_local_one(data, tmp_path):
    source, export = tiny(tmp_path / "source", "qwen3_vl"), tmp_path / "export"
    trained(source, data, "reward_model", train_iters=3, export_hf=export)
    rollouts = {"rollouts": [{"text": text} for text in ANSWERS]}
    stored = [{"prompt": row["prompt"], "images": row["images"]} | rollouts for row in rows.read_jsonl(data)]
    files = "--pretrained-checkpoint", source, "--data-path", rows.write_jsonl(tmp_path / "a.jsonl", stored)

    def scores(model, name):
        command("score-rollouts", *files, "--rewards", "model", "--reward-model", model, "--output", tmp_path / name)
        return torch.tensor([[each["reward"] for each in row["rollouts"]] for row in rows.read_jsonl(tmp_path / name)])

    with Vllm(export, tmp_path, "--runner", "pooling") as server:
        served, local = scores(server.url, "served"), scores(export, "local")
    print(f"GAP reward model: {(served - local).abs().max():.1e}, of scores that spread by {local.std():.1e}")
    assert (served - local).abs().max() < TOLERANCE < local.std() / 10


def test_a_served_teacher_gives_the_gradient_of_a_local_one(data, tmp_path):
    """The student has had an SFT, so that it samples no image token or row of padding, which a server is not sent."""
    source, student, teacher = tiny(tmp_path / "source", "qwen3_vl"), tmp_path / "student", tmp_path / "teacher"
    trained(source, data, "sft", train_iters=20, export_hf=student)
    trained(source, data, "sft", train_iters=3, export_hf=teacher)
    like = models.read_tensors(student)

    def step(recipe, **options):
        results = on_ranks(1, runs.one_step, runs.gradient_config(student, data, 4, recipe=recipe, **options), None)
        return runs.assemble(results, like)

    whole = {"teacher_top_k": len(like["lm_head.weight"])}
    sampled = online.SAMPLING | {"teacher_advantage": 1, "top_p": 0.3}
    with Vllm(teacher, tmp_path, "--enable-scale-out", "--max-logprobs", whole["teacher_top_k"]) as server:
        for recipe, options, if_served in (("distill", {}, whole), ("grpo_online", sampled, {})):
            served = step(recipe, teacher_checkpoint=server.url, **options | if_served)
            error = max(runs.relative_errors(served, step(recipe, teacher_checkpoint=teacher, **options)).values())
            print(f"GAP served teacher, {recipe}: largest relative error of a gradient {error:.1e}")
            assert error < TOLERANCE


def _step_and_experts(cfg):
    """On a rank: a step's metrics, the experts that its tokens went to, and those that were in the server's replies.

    On a CPU vLLM cannot reload experts, and in the first step it has the run's weights anyway.
    """
    with mock.patch.object(DiskSender, "send"), open_stepper(cfg) as trainer:
        from megatron_mpo.models.experts import IndexRouter

        used = []
        for router in (each for each in trainer.policy.modules() if isinstance(each, IndexRouter)):
            router.register_forward_hook(lambda _, __, output: used.append(output[1].numpy()))
        with mock.patch.object(Completion, "read", side_effect=Completion.read) as read:
            (batch,) = trainer.batches()
        replies = (json.loads(call.args[0])["choices"][0]["routed_experts"] for call in read.call_args_list)
        values = trainer.train_step(batch)
        return values, np.stack(used, axis=1), [np.load(io.BytesIO(base64.b64decode(each))) for each in replies]


def test_the_experts_that_vllm_reports_are_replayed(data, tmp_path):
    """The server is in fp32 and the trainer in bf16, so that they would choose differently."""
    with mock.patch.dict(models.MOE, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=48):
        model = tiny(tmp_path / "source", "qwen3_vl_moe-released")
    prompt = rows.write_jsonl(tmp_path / "one.jsonl", rows.read_jsonl(data)[:1])
    options = {"recipe": "grpo_online", "rewards": [f"{__name__}:checksum"], "num_generations": 2, "beta": 0}
    options |= {"max_new_tokens": 12, "concurrency": 1, "precision": "bf16"}
    with Vllm(model, tmp_path, "--enable-return-routed-experts", **RUNNER_V2) as server:
        configs = (
            runs.gradient_config(model, prompt, 1, server=server.url, save=tmp_path / x, router_replay=x, **options)
            for x in ("auto", "off")
        )
        (replayed, used, reported), (free, unforced, _) = (
            on_ranks(1, _step_and_experts, x, timeout=900)[0] for x in configs
        )
    print(
        f"GAP experts: {replayed[LOGPROB_DIFFERENCE]:.2e} replayed, {free[LOGPROB_DIFFERENCE]:.2e} free;",
        replayed[LIVE],
    )
    first, second = reported  # the micro-batch has the prompt, then each response
    expected = np.concatenate([first, second[-12:]])
    assert np.array_equal(used[: len(expected)], expected)
    assert (np.sort(unforced[: len(expected)]) != np.sort(expected)).any()
    assert replayed[LIVE] > 0


def test_top_p_with_a_temperature(data, tmp_path):
    model, run = tiny(tmp_path / "source", "qwen3_vl"), tmp_path / "run"
    options = {"rewards": [f"{__name__}:checksum"], "num_generations": 2, "max_new_tokens": 6, "train_iters": 2}
    options |= {"temperature": 0.7, "top_p": 0.6, "valid_data_path": data, "save": run}
    flags = "--return-sampling-mask", "--logprobs-mode", "processed_logprobs", "--enable-scale-out"
    with Vllm(model, tmp_path, *flags, **RUNNER_V2) as server:
        trained(model, data, "grpo_online", server=server.url, **options)
    gaps = [line[LOGPROB_DIFFERENCE] for line in runs.steps_of(run)]
    print("GAP nuclei: mean by step", *(f"{each:.1e}" for each in gaps))
    assert max(gaps) < TOLERANCE and runs.evaluations_of(run)


def test_responses_go_on_across_updates(data, tmp_path):
    """Each token's log-prob must be that of the weights which it is recorded under, given all that came before."""
    model, run = tiny(tmp_path / "source", "qwen3_vl"), tmp_path / "run"
    options = {"rewards": [f"{__name__}:checksum"], "num_generations": 2, "max_new_tokens": 150, "train_iters": 4}
    options |= {"max_staleness": 4, "global_batch_size": 1, "groups_in_flight": 6, "max_logprob_gap": 99, "save": run}
    options |= {"save_interval": 1, "save_safetensors": True, "most_recent_k": 9, "concurrency": 3, "log_prompts": 9}
    with Vllm(model, tmp_path, "--enable-scale-out") as server:
        trained(model, data, "grpo_online", server=server.url, **options)
    weights = [model, *(each.parent for each in sorted(run.glob("iter_*/*/*.safetensors")))]
    differences, mixed = [], 0
    for record in itertools.chain(*(online.samples(run, step) for step in range(1, 5))):
        for rollout in record["rollouts"]:
            versions = rollout.get("weight_versions") or [rollout["weight_version"]] * len(rollout["token_ids"])
            for number, version in enumerate(sorted(set(versions))):
                tokens, logprobs = scored(oracle.load_model(weights[version]), model, record, rollout)
                own = [place for place in range(len(tokens)) if versions[place] == version]
                differences += [
                    abs(logprobs[place, tokens[place]].item() - rollout["logprobs"][place]) for place in own
                ]
                mixed += len(own) if number else 0
    print(f"GAP across updates: at most {max(differences):.1e} over {len(differences)} tokens, {mixed} after an update")
    assert mixed and max(differences) < TOLERANCE


def test_the_demos_task_is_learned_at_a_staleness_of_4(tmp_path):
    example.prepare(tmp_path)
    model = oracle.load_model(tmp_path / "sft")  # on a CPU, vLLM does not update a tied output layer
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.save_pretrained(tmp_path / "sft")
    (tmp_path / "sft/model.safetensors.index.json").unlink()
    sizes = "--max-num-seqs", 64, "--max-num-batched-tokens", 4096
    with Vllm(tmp_path / "sft", tmp_path, "--enable-scale-out", *sizes) as server:
        options = {"server": server.url, "max_staleness": 4, "eval_at_start": True}
        before, after = example.train(tmp_path, "grpo_online", 0, **options)
    lines = runs.steps_of(tmp_path / "grpo_online-0")
    keys = "sampling/staleness", "sampling/stale/dropped_ratio", LOGPROB_DIFFERENCE
    print(f"GAP stale: {before:.1%} -> {after:.1%};", {key: np.mean([x[key] for x in lines]) for key in keys})
    assert after > before + 0.1 and max(line["sampling/staleness"] for line in lines) > 1


def _streamed(cfg, bucket):
    with open_stepper(cfg) as trainer:
        buckets = trainer.engine.weights.buckets_for_vllm(bucket)
        return {name: tensor.numpy().copy() for each in buckets for name, tensor in each.items()}


def test_vllm_takes_a_stack_of_experts_under_the_names_that_it_is_divided_into(data, tmp_path):
    with mock.patch.dict(models.MOE, moe_intermediate_size=192):
        model = tiny(tmp_path / "source", "qwen3_vl_moe-released")
    bucket = max(each.nbytes for name, each in models.read_tensors(model).items() if ".experts." not in name)
    (tensors,) = on_ranks(1, _streamed, runs.config(model, data), bucket)
    assert "model.language_model.layers.0.mlp.experts.3.up_proj.weight" in tensors
    shutil.copytree(model, served := tmp_path / "served", ignore=shutil.ignore_patterns("*.safetensors*"))
    safetensors.numpy.save_file(tensors, served / "model.safetensors")
    with Vllm(served, tmp_path) as server:
        records = sample(
            server, model, data, tmp_path / "a", "-n", 2, "--max-new-tokens", 8, "--served-model-name", served
        )
    assert gap("experts one by one", oracle.load_model(model), model, records) < TOLERANCE
