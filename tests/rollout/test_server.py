"""The client, against transformers' own server and against a double that fails in every way. Both are on loopback."""

import base64
import contextlib
import functools
import io
import json
import math
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
from PIL import Image

from benchmarks import loopback
from megatron_mpo.rollout.client import Completion, Server
from tests.support import oracle, rows
from tests.support.ranks import free_port

KEY = "made-up-key-1234"
LOGITS = torch.linspace(3, 0, 50)  # of the first token after a plain text
OPENAI_FIELDS = {"model", "messages", "prompt", "temperature", "top_p", "max_tokens", "seed"}


def prompt_ids(processor, body):
    """What a server makes of a request's prompt, with transformers' processor."""
    if "prompt" in body:
        return body["prompt"] if isinstance(body["prompt"], list) else [5]
    messages, images = json.loads(json.dumps(body["messages"])), []
    for turn in messages:
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        for part in turn["content"] if isinstance(turn["content"], list) else ():
            if part["type"] == "image_url":
                part["type"] = "image"
                images.append(Image.open(io.BytesIO(base64.b64decode(part.pop("image_url")["url"].partition(",")[2]))))
    options = {"tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return processor(text=[text], **({"images": images} if images else {}), add_special_tokens=False)["input_ids"][0]


def choice_for(state, body):
    tokens, logprobs = [100 + body.get("seed", 0) % 199, 6], [-0.5, -1.5]
    if body["max_tokens"] == 1:  # the likeliest token, which is all that a low top-p leaves
        logprob = (LOGITS / (body["temperature"] if "temperature" in state.logprobs_after else 1)).log_softmax(0)[0]
        tokens, logprobs = [0], [0.0 if "top_p" in state.logprobs_after else float(logprob)]
    choice = {"message": {"content": f"seed {body.get('seed')}"}, "finish_reason": "stop"}
    if body.get("return_token_ids"):
        choice |= {"token_ids": tokens, "prompt_token_ids": prompt_ids(state.processor, body)}
        choice["logprobs"] = {"content": [{"logprob": each} for each in logprobs]}
    return state.edit(choice, body)


class Double(loopback.Handler):
    def do_POST(self):
        state, body = self.server, json.loads(self.read_body())
        with state.lock:
            state.requests.append((self.headers["Authorization"], body))
            state.headers.append(str(self.headers))
            fault = state.faults.pop(0) if state.faults else None
            state.open += 1
            state.most_open = max(state.most_open, state.open)
        if fault == "slow":
            self.rfile.read(1)  # it returns once the client has given up and closed the connection
        elif fault == "waits for another":
            state.both_open.wait(60)
        with state.lock:
            state.open -= 1
            choice = choice_for(state, body)
        fault = 422 if state.is_strict and body.keys() - OPENAI_FIELDS else fault
        reply = (
            {"error": f"bad {self.headers['Authorization']}"}
            if isinstance(fault, int)
            else {"choices": [choice] * (fault != "empty")}
        )
        content = json.dumps(reply).encode()
        if fault != "dropped":
            headers = {"Location": f"{state.origin}/elsewhere", "Content-Length": len(content)}
            self.reply(fault if isinstance(fault, int) else 200, content[:9] if fault == "cut" else content, headers)

    def do_GET(self):
        state = self.server
        state.headers.append(str(self.headers))
        reply = {"data": [{"id": "policy", "root": state.root, **state.card}]}
        if self.path == "/weight_info":
            reply = state.label and {"weight_version": state.label}
        self.reply(200 if reply else 404, reply)


@contextlib.contextmanager
def running_double(processor):
    with loopback.Server(Double) as running:
        vars(running).update(lock=threading.Lock(), requests=[], headers=[], faults=[], open=0, most_open=0)
        vars(running).update(processor=processor, root=None, label=None, is_strict=False, logprobs_after=())
        running.card, running.edit = {}, lambda choice, body: choice
        running.both_open = threading.Barrier(2)
        running.options = "--server", running.url, "-n", 3
        yield running


@pytest.fixture
def double(monkeypatch, checkpoint):
    monkeypatch.setattr("megatron_mpo.rollout.client.FIRST_DELAY", 0.001)
    monkeypatch.setenv("MEGATRON_MPO_API_KEY", KEY)
    with running_double(oracle.load_processor(checkpoint())) as running:
        yield running


@pytest.fixture
def data(tmp_path):
    return rows.write_jsonl(tmp_path / "a.jsonl", rows.with_relative_images(rows.pairs(tmp_path, (1, 0, 0, 2))))


def test_it_survives_every_transient_fault(double, command, data, capsys):
    double.faults = ["waits for another"] * 2
    clean = command("sample-rollouts", data, *double.options, "--concurrency", 2, output="out/clean").read_text()
    assert double.most_open == 2 and len(double.requests) == 12
    double.faults = [429, 500, "empty", "dropped", "cut", "slow", 503, 425]
    assert command("sample-rollouts", data, *double.options, "--timeout", 1).read_text() == clean
    # On a busy machine a sound request may time out too, and be sent again.
    assert double.faults == [] and len(double.requests) >= 12 + 20 and "tried again" in capsys.readouterr().out

    rollouts = [each for line in clean.splitlines() for each in json.loads(line)["rollouts"]]
    assert len({body["seed"] for _, body in double.requests}) == 12
    assert all((each["token_ids"][1:], each["logprobs"]) == ([6], [-0.5, -1.5]) for each in rollouts)
    assert all(each["text"] == double.processor.tokenizer.decode(each["token_ids"][0]) for each in rollouts)
    assert {key for key, _ in double.requests} == {f"Bearer {KEY}"} and KEY not in clean
    contents = [body["messages"][0]["content"] for _, body in double.requests]
    url = next(content for content in contents if isinstance(content, list))[0]["image_url"]["url"]
    assert all(side % 32 == 0 for side in Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size)


def test_sampling_does_not_go_on_with_other_weights_under_the_same_name(double, command, data, capsys):
    options, double.root = (*double.options, "--served-model-name", "policy"), "exports/round-1"
    whole = command("sample-rollouts", data, *options).read_text()
    double.root = "exports/round-2"
    with pytest.raises(SystemExit, match="started with served_weights exports/round-1, not exports/round-2"):
        command("sample-rollouts", data, *options)
    double.root = None
    assert command("sample-rollouts", data, *options).read_text() == whole
    assert "Only the model's name shows" in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "message"), [(500, "failed 3 times"), (401, "answered 401"), (307, "answered 307")])
def test_a_lasting_fault_keeps_what_was_done_and_never_shows_the_key(fault, message, double, command, data, capsys):
    options = *double.options, "--concurrency", 1, "--retries", 2
    double.faults = [None] * 7 + [fault] * 20
    with pytest.raises(SystemExit, match=message) as caught:
        command("sample-rollouts", data, *options)
    assert "<key>" in str(caught.value) and KEY not in str(caught.value) + "".join(capsys.readouterr())
    double.faults, double.requests = [], []
    records = rows.read_jsonl(command("sample-rollouts", data, *options))
    assert [record["prompt"] for record in records] == [example["prompt"] for example in rows.read_jsonl(data)]
    assert len(double.requests) == 6


@pytest.fixture
def one(tmp_path):
    return rows.write_jsonl(tmp_path / "one.jsonl", [{"question": "what"}])


@pytest.mark.parametrize(
    ("after", "kept"),
    [
        ((), ["--top-p"]),
        (("temperature",), ["--temperature", "--top-p"]),
        (("temperature", "top_p"), ["--temperature"]),
    ],
    ids=["vllm", "sglang", "vllm's processed_logprobs"],
)
def test_log_probs_are_kept_if_they_follow_the_temperature_and_precede_top_p(after, kept, double, command, one, capsys):
    double.logprobs_after = after
    for flag in ("--temperature", "--top-p"):
        (record,) = rows.read_jsonl(command("sample-rollouts", one, *double.options, flag, 0.5, output=flag))
        assert ("logprobs" in record["rollouts"][0]) == (flag in kept) and "token_ids" in record["rollouts"][0]
        assert ("they are not kept" in capsys.readouterr().out) == (flag not in kept)


@pytest.mark.parametrize("key", [KEY, ""])
def test_nothing_from_openais_variables_is_sent_and_loopback_skips_the_proxy(key, double, command, one, monkeypatch):
    monkeypatch.setenv("MEGATRON_MPO_API_KEY", key)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: for-openai\nAuthorization: Bearer for-openai")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-openai")
    with running_double(double.processor) as proxy:
        for spelling in (str.lower, str.upper):
            monkeypatch.delenv(spelling("no_proxy"), raising=False)
            for name in ("http_proxy", "all_proxy"):
                monkeypatch.setenv(spelling(name), f"http://127.0.0.1:{proxy.server_port}")
        command("sample-rollouts", one, *double.options)
    assert not proxy.headers and "for-openai" not in "".join(double.headers)
    assert [sent for sent, _ in double.requests] == [f"Bearer {KEY}" if key else None] * 3


@pytest.mark.parametrize(
    ("url", "without_key", "with_key"),
    [
        *((f"https://{host}:8000/v1", False, False) for host in ("LocalHost", "127.0.0.2", "[::1]", "0.0.0.0")),
        ("http://node.invalid/v1", True, False),
        ("https://node.invalid/v1", True, True),
    ],
)
def test_a_proxy_is_used_only_for_another_host_and_where_it_cannot_read_the_key(url, without_key, with_key):
    server = Server(url, "policy", concurrency=1, timeout=1, retries=0)
    assert [server.may_use_proxy(has_key=each) for each in (False, True)] == [without_key, with_key]


def test_a_server_whose_weights_a_run_replaces_is_refused_before_and_during_a_job(double, command, data, tmp_path):
    def begin_a_run(choice, body):
        double.label = "default" if len(double.requests) < 2 else "megatron_mpo weights 0 12345678"
        return choice

    double.label, double.edit, options = "default", begin_a_run, (*double.options[:2], "--concurrency", 1)
    for _ in range(2):
        with pytest.raises(SystemExit, match="A training run has replaced the weights"):
            command("sample-rollouts", data, *options, "-n", 1)
        assert len(double.requests) == 2 and len(rows.read_jsonl(tmp_path / "out/rollouts.jsonl")) == 1
    double.label, double.edit = "megatron_mpo adapter 3 12345678", lambda choice, body: choice  # its base is intact
    assert len(rows.read_jsonl(command("sample-rollouts", data, *options, "-n", 1))) == 4


@pytest.mark.parametrize("is_strict", [True, False], ids=["refuses", "ignores"])
def test_a_server_without_vllms_fields_is_used_only_if_the_user_says_so(is_strict, double, command, one):
    double.is_strict = is_strict
    double.edit = lambda choice, body: {name: choice[name] for name in ("message", "finish_reason")}
    with pytest.raises(SystemExit, match=r"token ids.*pass --server-api openai"):
        command("sample-rollouts", one, *double.options, "--on-bad-row", "skip")
    (record,) = rows.read_jsonl(command("sample-rollouts", one, *double.options, "--server-api", "openai"))
    assert all(each["text"].startswith("seed") and "token_ids" not in each for each in record["rollouts"])


def with_logprob(value):
    return {"logprobs": {"content": [{"logprob": -1.0}, {"logprob": value}]}}


GARBAGE = [
    *((with_logprob(each), r"content\.1\.logprob is") for each in (math.nan, -math.inf, -9999.0, 3.0, None, "x", True)),
    *(({"token_ids": [5, each]}, r"token_ids\.1 is") for each in (-1, 1.5, "5", None, True)),
    ({"token_ids": [5, 99999]}, "99999 is outside the model's vocabulary"),
    ({"token_ids": [5] * 20000, "logprobs": None}, "20,000 token_ids, and max_tokens was 6"),
    ({"token_ids": [5]}, "1 token_ids and 2 logprobs"),
    ({"prompt_token_ids": [2**70]}, "outside the model's vocabulary"),
    ({"prompt_token_ids": "abc"}, "prompt_token_ids is 'abc'"),
    ({"finish_reason": "abort"}, "finish_reason is 'abort'"),
    ({"message": {"content": 7}}, r"message\.content is 7"),
]


@pytest.mark.parametrize(("fields", "message"), GARBAGE, ids=lambda each: f"{each}"[-30:])
def test_garbage_in_any_field_of_a_reply_is_named(fields, message):
    sound = {"message": {"content": "red"}, "finish_reason": "stop", "token_ids": [5, 6]} | with_logprob(-2.0)
    read = functools.partial(Completion.read, vocab_size=300, max_tokens=6)
    assert read(json.dumps({"choices": [sound]}).encode()).logprobs == [-1.0, -2.0]
    with pytest.raises(ValueError, match=message):
        read(json.dumps({"choices": [sound | fields]}).encode())


def test_a_reply_with_garbage_stops_the_job_and_is_not_stored(double, command, one, tmp_path):
    double.edit = lambda choice, body: choice | {"token_ids": [5, 99999]}
    with pytest.raises(SystemExit, match="a reply that is not valid: the token id 99999"):
        command("sample-rollouts", one, *double.options, "--on-bad-row", "skip")
    assert not (tmp_path / "out/rollouts.jsonl").read_text()


@pytest.mark.slow
def test_a_real_server_gives_the_same_responses_as_local_sampling(command, data, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    port = free_port()
    serve = ["serve", checkpoint(), "--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "transformers.cli.transformers", *map(str, serve)], stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 120
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert process.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.3)
        greedy, remote = (
            ("--temperature", 0, "-n", 1),
            ("--server", f"http://127.0.0.1:{port}/v1", "--concurrency", 1, "--retries", 1),
        )
        with pytest.raises(SystemExit, match="pass --server-api openai"):
            command("sample-rollouts", data, *greedy, *remote, output="refused")
        remote += "--server-api", "openai"
        served = rows.read_jsonl(command("sample-rollouts", data, *greedy, *remote, output="served"))
    finally:
        process.terminate()
        process.wait(60)
    local = rows.read_jsonl(command("sample-rollouts", data, *greedy))
    texts = [[record["rollouts"][0]["text"].strip() for record in records] for records in (served, local)]
    assert texts[0] == texts[1] and all(texts[0])


def test_a_prompt_that_the_server_refuses_is_a_bad_example(double, command, data, capsys):
    options = *double.options, "--concurrency", 1, "-n", 1
    double.faults = [None, 400, 400]
    with pytest.raises(SystemExit, match=r"a\.jsonl:2: .* answered 400"):
        command("sample-rollouts", data, *options)
    double.faults = [400, 400]
    assert len(rows.read_jsonl(command("sample-rollouts", data, *options, "--on-bad-row", "skip"))) == 3
    assert "Skipped" in capsys.readouterr().out


def test_a_request_has_openais_form_of_a_tool_call_and_the_runs_system_prompt_and_date(
    double, command, templated, tmp_path
):
    call = {"role": "tool_call", "content": '{"name": "look", "arguments": {"at": 1}}', "loss": False}
    messages = [rows.user("a"), call, {"role": "tool_response", "content": "b"}]
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": [{"name": "look"}]}])
    double.processor = oracle.load_processor(model := templated("llama3_2"))
    command("sample-rollouts", data, *double.options, "--system-prompt", "be short", model=model)
    _, body = double.requests[0]
    function = {"name": "look", "arguments": '{"at": 1}'}
    assert body["messages"][0] == {"role": "system", "content": "be short"}
    assert body["messages"][2] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": function}],
    }
    assert body["tools"] == [{"type": "function", "function": {"name": "look"}}]
    assert body["chat_template_kwargs"] == {"date_string": "26 Jul 2024"}
    assert body["tool_choice"] == "none"
    assert (body["min_p"], body["presence_penalty"], body["frequency_penalty"]) == (0, 0, 0)


def test_the_servers_prompt_must_be_that_of_training(double, command, checkpoint, tmp_path, capsys):
    (example,) = rows.pairs(tmp_path, [1])
    data, processor = rows.write_jsonl(tmp_path / "a.jsonl", [example]), oracle.load_processor(checkpoint())
    inputs, length = oracle.encode(processor, example, "chosen")
    right = inputs["input_ids"][0, :length].tolist()
    image, newline = right.index(processor.image_token_id), processor.tokenizer.encode("\n")

    def sample(prompt):
        # These are SGLang's names.
        ids = {"prompt_token_ids": prompt, "response_token_ids": [7, 8]}
        double.edit = lambda choice, body: {name: choice[name] for name in choice if name != "token_ids"} | ids
        return rows.read_jsonl(command("sample-rollouts", data, *double.options, "--on-bad-row", "skip"))

    with pytest.raises(SystemExit, match=rf"At token {length - 9} .*--chat-template-content-format openai"):
        sample(right[:-9] + newline + right[-9:])
    with pytest.raises(SystemExit, match=r"image tokens, not .*--mm-processor-kwargs"):
        sample(right[: image + 1] + right[image:])
    assert sample(right)[0]["rollouts"][0]["token_ids"] == [7, 8] and "token ids" not in capsys.readouterr().out


def test_the_models_name_and_length_are_checked_at_the_start(double, command, data):
    double.card = {"owned_by": "vllm", "max_model_len": 6}
    with pytest.raises(SystemExit, match=r"but policy\. .*--served-model-name"):
        command("sample-rollouts", data, *double.options)
    options = *double.options, "--served-model-name", "./policy/"
    with pytest.raises(SystemExit, match="--max-new-tokens 6 leaves no room"):
        command("sample-rollouts", data, *options)
    assert not double.requests
    command("sample-rollouts", data, *options, "--max-new-tokens", 2)
    assert {body["model"] for _, body in double.requests} == {"policy"}


def test_a_turn_is_continued_from_token_ids_and_no_key_is_made_up(double, command, checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("MEGATRON_MPO_API_KEY")
    (example,) = rows.pairs(tmp_path, [1])
    record = {"prompt": [rows.user("what", 1)], "images": example["images"], "rollouts": [{"text": "red is red is"}]}
    command("build-pairs", rows.write_jsonl(tmp_path / "a.jsonl", [record]), *double.options[:2])
    processor = oracle.load_processor(checkpoint())
    text = processor.apply_chat_template([rows.user("what")], tokenize=False, add_generation_prompt=True)
    response = processor.tokenizer.encode("red is red is")
    ((key, body),) = double.requests
    assert key is None and body["prompt"] == processor.tokenizer.encode(text) + response[: len(response) // 2]
