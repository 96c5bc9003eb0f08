"""Episodes in runs: the online recipes, a resume, a server, stored episodes in other jobs, `eval` and the report."""

import base64
import html.parser
import io
import json
import signal
import threading

import pytest
from PIL import Image

import megatron_mpo
from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE
from tests.support import episodes, models, online, oracle, rows, runs
from tests.support.episodes import HERE, Counter, call, look, looks_around, scripted, turns_so_far, with_script
from tests.support.ranks import on_ranks
from tests.support.vllm_double import Double, refuse
from tests.training.test_online import assert_same_gradients

PLAYING = {"tools": [f"{HERE}:look"], "rewards": [f"{HERE}:checksum"], "num_generations": 4, "max_new_tokens": 500}
STEPS = {"global_batch_size": 2, "lr": 1e-3, "lr_warmup_iters": 0, "tensorboard": False}


def command(*words):
    with scripted(looks_around):
        main([*map(str, words), "--num-workers", "1"])


@pytest.mark.parametrize(
    ("recipe", "ranks", "layout"),
    [("grpo", 2, {"cp": 2}), ("distill", 1, {}), ("grpo", 4, {"tp": 2, "sp": True, "pp": 2, "temperature": 0.8})],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_an_online_step_is_the_offline_step_on_its_episodes(recipe, ranks, layout, checkpoint, tmp_path):
    run, policy = tmp_path / "run", checkpoint(drift=0.1)
    teacher = {"teacher_checkpoint": checkpoint("qwen3_vl-tied")} if recipe == "distill" else {}
    theirs = {"teacher_prompt": [[rows.user("the shape is red", images)] for images in (1, 0)]} if teacher else {}
    options = PLAYING | layout | teacher | {"recipe": f"{recipe}_online", "save": run}
    cfg = runs.gradient_config(checkpoint(), online.prompts(tmp_path, (1, 0), **theirs), 2, **options)
    results = on_ranks(ranks, with_script, looks_around, runs.one_step, cfg, policy)

    cfg = runs.gradient_config(checkpoint(), run / "samples/step_0000001.jsonl", 2, recipe=recipe, **teacher)
    offline = on_ranks(1, runs.one_step, cfg, policy)
    assert_same_gradients(results, offline, oracle.gradients(oracle.load_model(policy)))
    values, sampled = results[0][0], [each for line in online.samples(run) for each in line["rollouts"]]
    turns = [turn for each in sampled for turn in each["messages"] if turn["role"] == "assistant"]
    assert values[LOGPROB_DIFFERENCE] < 1e-5
    assert (values["tools/call_frequency"], values["tools/failure_frequency"]) == (len(turns) / 8 - 1, 0)
    assert values["completions/mean_length"] == sum(len(each["token_ids"]) for each in turns) / 8


def test_a_teachers_own_prompt_and_its_stored_top_k_cover_every_turn(checkpoint, tmp_path):
    """With the whole vocabulary stored, transformers' teacher gives the loss that Megatron's does."""
    data, path = online.prompts(tmp_path, (1,), teacher_prompt=[[rows.user("it is red", 1)]]), tmp_path / "top.jsonl"
    teacher, paths = checkpoint("qwen3_vl-tied"), ("--pretrained-checkpoint", checkpoint(), "--data-path", data)
    top_k = "--teacher-checkpoint", teacher, "--top-logprobs", models.TEXT["vocab_size"]
    command("sample-rollouts", *paths, "--tools", f"{HERE}:look", "-n", 2, *top_k, "--output", path)
    stored, live = (
        on_ranks(1, runs.one_step, runs.gradient_config(checkpoint(), path, 1, recipe="distill", **own), None)
        for own in ({}, {"teacher_checkpoint": teacher})
    )
    assert stored[0][0]["loss"] == pytest.approx(live[0][0]["loss"], rel=1e-4)


def test_online_mpo_and_build_pairs_pair_the_same_episodes(checkpoint, tmp_path):
    run, policy, pairs = tmp_path / "run", checkpoint(drift=0.1), tmp_path / "pairs.jsonl"
    cfg = runs.gradient_config(
        checkpoint(), online.prompts(tmp_path, (1, 0)), 2, recipe="mpo_online", save=run, **PLAYING
    )
    ((values, _),) = on_ranks(1, with_script, looks_around, runs.one_step, cfg, policy)
    assert values[LOGPROB_DIFFERENCE] < 1e-5

    paths = "--pretrained-checkpoint", checkpoint(), "--data-path", run / "samples/step_0000001.jsonl"
    command("build-pairs", *paths, "--output", pairs)
    lines, ranked = rows.read_jsonl(pairs), []
    for line in online.samples(run):
        bare = {json.dumps(_without_tokens(each["messages"])): each["reward"] for each in line["rollouts"]}
        ranked += [(one, other) for one in bare for other in bare if bare[one] > bare[other]]
    assert sorted((json.dumps(each["chosen"]), json.dumps(each["rejected"])) for each in lines) == sorted(ranked)
    ((offline, _),) = on_ranks(1, runs.one_step, runs.gradient_config(checkpoint(), pairs, len(lines)), policy)
    assert offline["tokens"] < 2 * values["tokens"], f"the {len(lines)} pairs share their prompts and their calls"


def _without_tokens(messages):
    return [{key: x[key] for key in x if key not in ("token_ids", "logprobs", "prompt_checksum")} for x in messages]


@pytest.mark.parametrize("recipe", ["sft", "dspark"])
def test_sft_and_a_draft_train_on_stored_episodes_alike_with_and_without_sharing(recipe, checkpoint, tmp_path):
    paths = "--pretrained-checkpoint", checkpoint(), "--data-path", online.prompts(tmp_path, (1, 0))
    command(
        "sample-rollouts", *paths, "--tools", f"{HERE}:look", "-n", 3, "--output", data := tmp_path / "stored.jsonl"
    )
    draft = {"draft_num_layers": 1, "block_size": 3, "markov_rank": 4, "num_anchors": 40} if recipe == "dspark" else {}
    shared, plain = (
        on_ranks(
            1,
            runs.one_step,
            runs.gradient_config(checkpoint(), data, 6, recipe=recipe, share_prompt=share, seq_length=8000, **draft),
            None,
        )[0]
        for share in (True, False)
    )
    assert shared[0]["loss"] == pytest.approx(plain[0]["loss"], rel=1e-5)
    assert shared[0]["tokens"] < 0.5 * plain[0]["tokens"]
    for (name, _, ours), (_, _, expected) in zip(shared[1], plain[1], strict=True):
        assert (ours - expected).norm() <= 1e-4 * expected.norm(), name


def counts(request):
    done = turns_so_far(request)
    return call("look", at=done) + call("add", amount=request.seed % 5) if done < 2 else "red"


def _train_with_objects(cfg, stop_at=None):
    """On a rank: as a user of TRL would call it."""

    def doubled(completions, environments, **_):
        return [2 * each.count for each in environments]

    def stop(event):
        if event.kind == "step" and event.step == stop_at:
            signal.raise_signal(signal.SIGTERM)

    with scripted(counts):
        try:
            return train(cfg, [stop], tools=[look], environment_factory=Counter, reward_funcs=doubled).step
        except SystemExit as stopped:
            return stopped.code


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow_after(1)
def test_a_resume_in_the_middle_of_a_round_calls_no_tool_again_and_changes_nothing(ranks, checkpoint, tmp_path):
    logs = {}
    for name, stops in {"unbroken": [None], "resumed": [1, None]}.items():
        data = online.prompts(tmp_path, (1, 0, 1, 0), start=[0] * 4, log=[str(log := tmp_path / "log")] * 4)
        options = (
            PLAYING
            | STEPS
            | {"tools": [], "rewards": [], "num_generations": 3, "max_new_tokens": 700, "steps_per_generation": 2}
        )
        cfg = runs.config(checkpoint(), data, "grpo_online", train_iters=3, save=tmp_path / name, **options)
        assert [on_ranks(ranks, _train_with_objects, cfg, stop)[0] for stop in stops] == [143, 3][-len(stops) :]
        logs[name] = len(episodes.events(log, "add"))
        assert set(episodes.events(log, "exit")) == set(episodes.events(log, "reset"))
        log.unlink()
    assert logs["resumed"] == logs["unbroken"] == 2 * 4 * 3 * 2
    assert runs.repeatable_metrics(tmp_path / "resumed") == runs.repeatable_metrics(tmp_path / "unbroken")
    step = runs.steps_of(tmp_path / "resumed")[0]
    assert step["rewards/argument:doubled/mean"] == pytest.approx(20 * step["rewards/Counter/mean"])


class Signalling(Counter):
    hanging = threading.Barrier(2 * 4, timeout=60)

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """
        self._note("add")
        if self.hanging.wait() == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        threading.Event().wait(300)


def _train_until_a_signal(cfg):
    with scripted(counts), pytest.raises(SystemExit) as stopped:
        train(cfg)
    return stopped.value.code


def test_a_signal_leaves_every_environment_at_once_though_its_tools_hang(checkpoint, tmp_path):
    data = online.prompts(tmp_path, (0, 0), start=[0] * 2, log=[str(log := tmp_path / "log")] * 2)
    options = PLAYING | STEPS | {"environment": f"{__name__}:Signalling", "tool_timeout": 200, "save": tmp_path / "run"}
    assert on_ranks(
        1, _train_until_a_signal, runs.config(checkpoint(), data, "grpo_online", **options), timeout=100
    ) == [143]
    assert sorted(episodes.events(log, "exit")) == sorted(episodes.events(log, "reset")) != []


class Unrewarding:
    def reset(self, **_):
        pass


def test_an_environment_without_a_reward_needs_another(checkpoint, tmp_path):
    options = PLAYING | {"rewards": [], "environment": f"{__name__}:Unrewarding"}
    with pytest.raises(UserError, match="Nothing rewards the episodes"):
        on_ranks(1, train, runs.config(checkpoint(), online.prompts(tmp_path), "grpo_online", **options))


def test_a_server_gets_the_sampled_tokens_by_its_token_route(checkpoint, tmp_path):
    run = tmp_path / "run"
    with Double(checkpoint()) as server:
        server.script = lambda text: (
            "red" + " a" * (server.seed % 3) if text.count("<tool_response>") == 2 else call("look", at=server.seed % 2)
        )
        options = PLAYING | STEPS | {"server": server.url, "save": run, "train_iters": 2, "num_generations": 2}
        server.card["max_model_len"] = 4096
        on_ranks(1, train, runs.config(checkpoint(), online.prompts(tmp_path, (1, 0)), "grpo_online", **options))
        assert server.log.count("inference/v1/generate") == 2 * 2 * 2 * 3 and "v1/chat/completions" not in server.log
        assert max(step[LOGPROB_DIFFERENCE] for step in runs.steps_of(run)) < 1e-5

        server.restart()
        paths = (
            "--pretrained-checkpoint",
            checkpoint(),
            "--data-path",
            tmp_path / "prompts.jsonl",
            "--server",
            server.url,
        )
        server.before["inference/v1/generate"] = [None, refuse(400)]
        with pytest.warns(UserWarning, match="the sampler cannot take their next turn"):
            command(
                "sample-rollouts",
                *paths,
                "--tools",
                f"{HERE}:look",
                "-n",
                1,
                "--concurrency",
                1,
                "--output",
                cut := tmp_path / "cut.jsonl",
            )
        (first,), (second,) = (line["rollouts"] for line in rows.read_jsonl(cut))
        assert (first["limit"], len(first["messages"]), len(second["messages"])) == ("sampler", 1, 5)

        server.before["inference/v1/generate"] = [refuse(404)] * 9
        with pytest.raises(SystemExit, match="started with --enable-scale-out"):
            command("sample-rollouts", *paths, "--tools", "zoom", "-n", 1, "--output", tmp_path / "out.jsonl")


class _Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.pictures, self.text, self.tags = [], "", set()
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.pictures.append(Image.open(io.BytesIO(base64.b64decode(dict(attributes)["src"].partition(",")[2]))))

    def handle_data(self, data):
        self.text += data


def zooms(request):
    return (
        "<marquee>red"
        if turns_so_far(request)
        else call("image_zoom_in_tool", bbox_2d=[0, 0, 500, request.seed % 9 + 500])
    )


def test_eval_takes_the_runs_tools_and_the_report_shows_each_turn_with_its_pictures(checkpoint, tmp_path):
    run, results, data = tmp_path / "run", tmp_path / "eval", online.prompts(tmp_path, (1, 1))
    options = (
        PLAYING
        | STEPS
        | {"tools": ["zoom"], "max_turns": 3, "max_pixels": 64 * 64, "train_iters": 1, "valid_data_path": data}
    )
    options |= {"rewards": ["format"], "format_pattern": ".*red", "save": run}
    on_ranks(1, with_script, zooms, train, runs.config(checkpoint(), data, "grpo_online", **options))
    assert runs.evaluations_of(run)[-1]["eval/generated/tools/call_frequency"] == 1

    cfg = runs.config(run, [], "grpo_online", valid_data_path=data)
    cfg.generation.rewards = ["format"]
    (summary,) = on_ranks(1, with_script, zooms, megatron_mpo.evaluate, cfg, results)
    assert (summary["metrics"]["generated/reward"], summary["metrics"]["generated/episodes/mean_turns"]) == (1, 2)
    for folder, count in ((run, 2 * 4), (results, 2)):
        main(["report", str(folder), "--html"])
        page = _Page(folder / "report.html")
        assert page.text.count('image_zoom_in_tool({"bbox_2d": [0, 0, 500') == page.text.count("<marquee>red") == count
        assert len(page.pictures) == 2 + count and "marquee" not in page.tags
