"""The client, against transformers' own server and against a double that fails in every way. Both are on loopback."""

import base64
import contextlib
import http.server
import io
import json
import socket
import subprocess
import sys
import threading
import time

import pytest
from PIL import Image

from tests.support import oracle, rows
from tests.support.ranks import free_port

KEY = "made-up-key-1234"


class Double(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        state, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with state.lock:
            state.requests.append((self.headers["Authorization"], body))
            fault = state.faults.pop(0) if state.faults else None
            state.open += 1
            state.most_open = max(state.most_open, state.open)
        if fault == "slow":
            self.rfile.read(1)  # it returns once the client has given up and closed the connection
        elif fault == "waits for another":
            state.both_open.wait(60)
        with state.lock:
            state.open -= 1
        choice = {"message": {"content": f"seed {body['seed']}"}, "finish_reason": "stop", "token_ids": [5, 6]}
        choice["logprobs"] = {"content": [{"logprob": -0.5}, {"logprob": -1.5}]}
        choice = state.edit(choice, body)
        reply = (
            {"error": f"bad {self.headers['Authorization']}"}
            if isinstance(fault, int)
            else {"choices": [choice] * (fault != "empty")}
        )
        content = json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):  # the client has given up on the slow one
            if fault != "dropped":
                self.send_response(fault if isinstance(fault, int) else 200)
                self.send_header("Location", f"http://127.0.0.1:{state.server_port}/elsewhere")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content[:9] if fault == "cut" else content)

    def do_GET(self):
        content = json.dumps({"data": [{"id": "policy", "root": self.server.root, **self.server.card}]}).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def double(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.01)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Double) as running:
        vars(running).update(lock=threading.Lock(), requests=[], faults=[], open=0, most_open=0, root=None)
        running.card, running.edit = {}, lambda choice, body: choice
        running.both_open = threading.Barrier(2)
        running.options = "--server", f"http://127.0.0.1:{running.server_port}/v1", "-n", 3
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def data(tmp_path):
    return rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, (1, 0, 0, 2)))


def test_it_survives_every_transient_fault(double, command, data, capsys):
    double.faults = ["waits for another"] * 2
    clean = command("sample-rollouts", data, *double.options, "--concurrency", 2, output="out/clean").read_text()
    assert double.most_open == 2 and len(double.requests) == 12
    double.faults = [429, 500, "empty", "dropped", "cut", "slow", 503, 425]
    assert command("sample-rollouts", data, *double.options, "--timeout", 1).read_text() == clean
    # On a busy machine a sound request may time out too, and be sent again.
    assert double.faults == [] and len(double.requests) >= 12 + 20 and "tried again" in capsys.readouterr().out

    rollouts = [each for line in clean.splitlines() for each in json.loads(line)["rollouts"]]
    assert len({each["text"] for each in rollouts}) == 12
    assert (rollouts[0]["token_ids"], rollouts[0]["logprobs"]) == ([5, 6], [-0.5, -1.5])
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


def test_log_probs_are_not_kept_at_another_temperature(double, command, data, capsys):
    record, *_ = rows.read_jsonl(command("sample-rollouts", data, *double.options, "--temperature", 0.5))
    assert "logprobs" not in record["rollouts"][0] and "Log-probs are not kept" in capsys.readouterr().out


@pytest.mark.slow
def test_a_real_server_gives_the_same_responses_as_local_sampling(
    command, data, checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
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
        served = rows.read_jsonl(command("sample-rollouts", data, *greedy, *remote, output="served"))
    finally:
        process.terminate()
        process.wait(60)
    assert "no longer sent" in capsys.readouterr().out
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
    command("sample-rollouts", data, *double.options, "--system-prompt", "be short", model=templated("llama3_2"))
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
        ids = {"prompt_token_ids": prompt, "token_ids": None, "response_token_ids": [7, 8]}
        double.edit = lambda choice, body: choice | ids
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
    monkeypatch.delenv("OPENAI_API_KEY")
    (example,) = rows.pairs(tmp_path, [1])
    record = {"prompt": [rows.user("what", 1)], "images": example["images"], "rollouts": [{"text": "red is red is"}]}
    double.edit = lambda choice, body: {"text": " blue", "finish_reason": "stop"}
    command("build-pairs", rows.write_jsonl(tmp_path / "a.jsonl", [record]), *double.options[:2])
    processor = oracle.load_processor(checkpoint())
    text = processor.apply_chat_template([rows.user("what")], tokenize=False, add_generation_prompt=True)
    response = processor.tokenizer.encode("red is red is")
    ((key, body),) = double.requests
    assert key is None and body["prompt"] == processor.tokenizer.encode(text) + response[: len(response) // 2]
