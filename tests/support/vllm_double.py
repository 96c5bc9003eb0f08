"""A stand-in for vLLM in its development mode, on loopback. It samples with transformers' model."""

import base64
import contextlib
import io
import itertools
import json
import multiprocessing.connection
import re
import sys
import threading
import time
import types
import urllib.parse
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from benchmarks import loopback
from tests.support import episodes, models, oracle, routing


class Refusal(Exception):
    pass


class Double(loopback.Server):
    """`before[route]` lists what to call at the next requests to that route: None, or a function of the double."""

    def __init__(self, folder):
        super().__init__(_Handler)
        self.folder = folder
        self.processor = oracle.load_processor(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.lock, self.log, self.before, self.down_until = threading.Condition(), [], {}, 0.0
        self.buckets, self.between_tokens = [], lambda tokens: None
        self.card = {"id": str(folder), "owned_by": "vllm", "max_model_len": 512}
        self.variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}
        self.config = {
            "model_config": {"logprobs_mode": "raw_logprobs"},
            "parallel_config": {"worker_cls": "vllm.v1.worker.gpu_worker.Worker"},
            "lora_config": {"max_lora_rank": 16, "enable_tower_connector_lora": True},
            "weight_transfer_config": {"backend": "nccl"},
        }
        self.restart()

    def restart(self, seconds=0.0):
        self.model, self.adapters = oracle.load_model(self.folder), {}
        self.label, self.is_paused, self.group, self.is_updating = "default", False, None, False
        self.down_until, self.asleep = time.monotonic() + seconds, set()

    def answer(self, route, body):
        if hook := (self.before.get(route) or [None]).pop(0):
            hook(self)
        if time.monotonic() < self.down_until:
            raise ConnectionError
        self.log.append(route)
        path, _, query = route.partition("?")
        return getattr(self, "on_" + path.replace("/", "_"))(**body, **dict(urllib.parse.parse_qsl(query)))

    def on_v1_models(self):
        return {"data": [self.card]}

    def on_server_info(self, config_format):
        return {"vllm_config": self.config, "vllm_env": self.variables}

    def on_weight_info(self):
        return {"weight_version": self.label}

    def on_update_weight_version(self, new_version):
        self.label = new_version

    def on_pause(self, mode):
        self.is_paused, self.keeps_requests = True, mode == "keep"

    def on_resume(self):
        self.is_paused = False
        self.lock.notify_all()

    def on_is_sleeping(self):
        return {"is_sleeping": self.is_paused or bool(self.asleep)}

    def on_sleep(self, level):
        assert level == "1" and self.config["model_config"]["enable_sleep_mode"]
        self.is_paused, self.keeps_requests, self.asleep = True, False, {"weights", "kv_cache"}

    def on_wake_up(self, tags=None):
        """As in vLLM, it goes on only once all of it is awake."""
        self.asleep -= {tags} if tags else self.asleep
        self.is_paused = bool(self.asleep)

    def on_collective_rpc(self, method, kwargs):
        folder = Path(kwargs["weights_path"])
        assert method == "reload_weights" and list(folder.parent.iterdir()) == [folder]
        self._load(models.read_tensors(folder))

    def on_v1_load_lora_adapter(self, lora_name, lora_path):
        import peft

        assert self.is_paused and (self.keeps_requests or not self.adapters)
        self.adapters[lora_name] = peft.PeftModel.from_pretrained(oracle.load_model(self.folder), lora_path)

    def on_v1_unload_lora_adapter(self, lora_name):
        if not self.adapters.pop(lora_name, None):
            raise Refusal(404)

    def on_get_world_size(self):
        return {"world_size": 1}

    def on_init_weight_transfer_engine(self, init_info):
        address = init_info.pop("master_address"), init_info.pop("master_port")
        assert address[0] == "127.0.0.1" and init_info["packed"] is False
        self.rank, self.world_size = init_info["rank_offset"], init_info["world_size"]
        for _ in range(1000):
            with contextlib.suppress(ConnectionRefusedError):
                self.group = multiprocessing.connection.Client(address)
                return
            time.sleep(0.01)

    def on_start_weight_update(self):
        assert self.group
        if self.is_updating:
            raise Refusal(500)
        self.is_updating = True

    def on_update_weights(self, update_info):
        assert self.is_updating
        self.buckets.append(0)
        for name, dtype, shape in zip(*(update_info[key] for key in ("names", "dtype_names", "shapes")), strict=True):
            data = bytearray(self.group.recv_bytes())
            self._load({name: torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)})
            self.buckets[-1] += len(data)

    def on_finish_weight_update(self, weight_version):
        if not self.is_updating:
            raise Refusal(500)
        self.is_updating, self.label = False, weight_version

    def _load(self, tensors):
        assert self.is_paused and "weights" not in self.asleep
        for name, tensor in tensors.items():
            if found := re.fullmatch(r"(.*experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
                stack = self.model.get_parameter(f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj")
                stack.data[int(found[2])].split(len(tensor))[found[3] == "up"].copy_(tensor)
            else:  # vLLM takes Qwen3-VL's stacks of experts only as they were released
                self.model.get_parameter(name).data.copy_(tensor.transpose(1, 2) if ".experts." in name else tensor)

    def on_v1_chat_completions(self, model, messages, **settings):
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        reply = self._generate(model, self.tokenizer.encode(text), **settings)
        (choice,) = reply["choices"]
        del choice["weight_versions"], choice["sampling_mask"]
        choice["message"] = {"content": self.tokenizer.decode(choice["token_ids"])}
        return self.edit(reply)

    @torch.no_grad()
    def _generate(self, model, prompt, max_tokens, temperature, seed, stop_token_ids, top_p=1, top_k=-1, **_):
        options, tokens, logprobs, labels, nuclei = self.config["model_config"], [], [], [], []
        if options.get("return_sampling_mask") and (temperature <= 0 or top_k <= 0):
            raise Refusal(400)
        if model != self.card["id"] and model not in self.adapters:
            raise Refusal(404)
        rng = torch.Generator().manual_seed(seed)
        while len(tokens) < max_tokens and not set(tokens) & set(stop_token_ids):
            self.between_tokens(tokens)
            if self.is_paused and not self.keeps_requests:
                raise Refusal(503)
            assert self.lock.wait_for(lambda: not self.is_paused, 60) and not self.asleep
            policy = self.adapters.get(model) if model != self.card["id"] else self.model
            logits, experts = self._forward(policy, prompt + tokens)
            scaled = logits / (temperature or 1)
            scaled = TopKLogitsWarper(top_k)(None, scaled) if top_k > 0 else scaled
            scaled = TopPLogitsWarper(top_p)(None, scaled) if top_p < 1 else scaled
            tokens.append(int(scaled.softmax(1).multinomial(1, generator=rng) if temperature else logits.argmax()))
            shown = scaled if options["logprobs_mode"] == "processed_logprobs" else logits
            logprobs.append({"logprob": float(shown.log_softmax(1)[0, tokens[-1]])})
            labels.append(self.label)
            nuclei.append(scaled[0].isfinite().nonzero()[:, 0].tolist())
        starts = [n for n, label in enumerate(labels) if not n or label != labels[n - 1]]
        spans = [{"version": labels[a], "start": a, "end": b} for a, b in itertools.pairwise([*starts, len(tokens)])]
        choice = {"token_ids": tokens, "logprobs": {"content": logprobs}, "weight_versions": spans}
        choice |= {"finish_reason": "stop" if tokens[-1] in stop_token_ids else "length", "routed_experts": experts}
        choice["sampling_mask"] = nuclei if options.get("return_sampling_mask") else None
        return {"prompt_token_ids": prompt, "choices": [choice]}

    def _forward(self, policy, tokens):
        """The next token's logits [1, vocabulary], and the experts as vLLM reports them."""
        if not self.config.get("aux_output_config"):
            return policy(input_ids=torch.tensor([tokens])).logits[:, -1], None
        with routing.recording(policy) as chosen:
            logits = policy(input_ids=torch.tensor([tokens])).logits[:, -1]
        rows = np.zeros(
            (len(tokens), policy.config.get_text_config().num_hidden_layers, chosen[max(chosen)].shape[1]), np.uint8
        )
        for layer, each in chosen.items():
            rows[:, layer] = each
        np.save(file := io.BytesIO(), rows)
        return logits, base64.b64encode(file.getvalue()).decode()

    @torch.no_grad()
    def on_inference_v1_generate(self, model=None, token_ids=(), content_parts=(), sampling_params=None, **options):
        """With a `self.script`, its turn is that of the context's text, with the model's log-probs."""
        if not token_ids:
            raise Refusal(400)
        if not (hasattr(self, "script") or "prompt_logprobs" in sampling_params):
            return self.edit(self._generate(model, token_ids, **sampling_params))
        assert not self.is_paused and model == self.card["id"]
        images = episodes.images_in([{"content": [{"image": each["url"]} for each in content_parts]}])
        if "prompt_logprobs" in sampling_params:
            return self._score(token_ids, images, sampling_params["prompt_logprobs"])
        assert options["return_token_ids"]
        text, self.seed = self.tokenizer.decode(token_ids), sampling_params["seed"]
        tokens = self.tokenizer.encode(self.script(text) + self.tokenizer.eos_token)
        logprobs = episodes.turn_logprobs(self.model, self.processor, text, images, tokens).tolist()
        prompt = self.processor(text=[text], images=images or None)["input_ids"][0]
        choice = {
            "token_ids": tokens,
            "finish_reason": "stop",
            "logprobs": {"content": [{"logprob": x} for x in logprobs]},
        }
        return {"prompt_token_ids": prompt, "choices": [choice]}

    def _score(self, token_ids, images, top_k):
        """As in vLLM, each entry has the token itself beside the likeliest ones."""
        inputs, image = {}, getattr(self.model.config, "image_token_id", None)
        if images:
            inputs = dict(self.processor.image_processor(images, return_tensors="pt"))
            sizes = iter(inputs["image_grid_thw"].prod(1) // 4)
            token_ids = [x for token in token_ids for x in [token] * (int(next(sizes)) if token == image else 1)]
            inputs["mm_token_type_ids"] = (torch.tensor([token_ids]) == image).int()
        rows = self.model(input_ids=torch.tensor([token_ids]), **inputs).logits[0].log_softmax(1)
        entries = [
            {each: {"logprob": float(row[each])} for each in (token, *row.topk(top_k).indices.tolist())}
            for token, row in zip(token_ids[1:], rows, strict=False)
        ]
        return {"prompt_logprobs": [None, *entries]}

    def on_tokenize(self, model, prompt, add_special_tokens):
        return {"tokens": self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)}

    def edit(self, reply):
        return reply


class _Handler(loopback.Handler):
    def do_POST(self):
        body = json.loads(self.read_body() or "{}")
        try:
            with self.server.lock:
                status, reply = 200, self.server.answer(self.path[1:], body)
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": "refused"}
        except (ConnectionError, EOFError):
            return
        self.reply(status, reply)

    do_GET = do_POST


def refuse(status):
    def hook(_):
        raise Refusal(status)

    return hook


class _Group:
    """What vLLM's `trainer_init` returns, with a socket in place of NCCL."""

    def __init__(self, info):
        with multiprocessing.connection.Listener((info["master_address"], info["master_port"])) as listener:
            self._connections = [listener.accept() for _ in range(info["world_size"] - 1)]

    def broadcast(self, tensor, src, stream):
        assert src == 0 and tensor.is_contiguous()  # NCCL reads straight from its pointer
        for connection in self._connections:
            connection.send_bytes(tensor.numpy().tobytes())

    def destroy(self):
        pass


def install_transport():
    """On a rank: stand in for the part of the package vllm that a trainer imports."""
    path = ["vllm", "distributed", "weight_transfer", "nccl_common"]
    for name in (".".join(path[:count]) for count in range(1, 5)):
        sys.modules[name] = module = types.ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
    module.trainer_init = _Group
