"""A stand-in for a vLLM server on the loopback address: its routes and its traps, over a model's own forward."""

import base64
import contextlib
import copy
import io
import json
import os
import queue
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import naive
import numpy as np
import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from truestep.data.vision import Vision
from truestep.models.config import PretrainedConfig

GENERATE = "/inference/v1/generate"
_ONE_AT_A_TIME = threading.RLock()


class Answer(Exception):
    """Its arguments are a status and a message. With none, the connection is dropped."""


class FakeVllm:
    """`before(route, body)` may raise an `Answer`, or change the server. `is_old` stands for release 0.23.

    `lingers(body)` may give a number of tokens, after which that request waits to be aborted.
    `servers/test_stand_in.py` holds it to the real ones.
    """

    def __init__(self, path, masks=True, raw=False, is_old=False, drops=(), context=2048, max_logprobs=100, **options):
        self.path, self.masks, self.raw, self.is_old, self.drops = path, masks, raw, is_old, drops
        self.context, self.max_logprobs, self.options = context, max_logprobs, options
        self.before, self.tokens = lambda route, body: None, lambda: 0
        self.lingers, self.aborted = lambda body: 0, threading.Event()
        self.calls, self.starts, self.broadcasts = [], [], queue.Queue()
        self.ignores_updates, self.takes_parts, self.closing = False, False, threading.Event()
        self.restart()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._http.fake, self._http.request_queue_size = self, 256
        self._http.server_bind()
        self._http.server_activate()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        with _ONE_AT_A_TIME:
            self.model, self.label, self.adapters = naive.load(self.path), "default", {}
        self.asleep, self.paused, self.group, self.cache = set(), False, None, {}
        self.received = None  # of an update that is open

    def close(self):
        self.closing.set()
        self.aborted.set()
        self._http.shutdown()
        self._http.server_close()

    def hang(self):
        self.closing.wait()
        raise Answer

    def routes(self):
        return [route for route, _ in self.calls if route not in ("/health", "/metrics")]

    def samples_asked(self):
        return [body for route, body in self.calls if route == GENERATE and "seed" in body["sampling_params"]]

    def program(self, folder):
        """A virtual environment whose `vllm` starts at once, since it only passes requests on to this server."""
        script = Path(folder, "bin", "vllm")
        script.parent.mkdir(parents=True)
        relay = Path(__file__).with_name("fake_vllm_program.py")
        script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{relay}" {self._http.server_port} "$@"\n')
        script.chmod(0o755)
        return str(folder)

    def answer(self, route, body):
        self.calls.append((route, body))
        self.before(route, body)
        place = urlsplit(route)
        name, query = place.path.strip("/").replace("/", "_"), {k: v[0] for k, v in parse_qs(place.query).items()}
        if not hasattr(self, f"_{name}") or (self.is_old and name in ("update_weight_version", "weight_info")):
            raise Answer(404, "Not Found")
        with _ONE_AT_A_TIME if name != "update_weights" else threading.Lock(), torch.no_grad():
            aborted, tokens = self.aborted, route == GENERATE and self.lingers(body)
            body = body | {"sampling_params": body["sampling_params"] | {"max_tokens": tokens}} if tokens else body
            reply = getattr(self, f"_{name}")(**query, **(body or {})) or {}
        for choice in reply["choices"] if tokens else ():
            if choice["finish_reason"] == "length":
                assert aborted.wait(60)
                choice |= {"finish_reason": "abort", "routed_experts": None}
        return reply

    def _started(self, **start):
        self.starts.append(start)
        self.masks = "--return-sampling-mask" in start["words"]
        self.raw = "--logprobs-mode=processed_logprobs" not in start["words"]
        self.restart()

    def _health(self):
        pass

    def _metrics(self):
        return f"# TYPE vllm:generation_tokens_total counter\nvllm:generation_tokens_total{{e=0}} {self.tokens()}\n"

    def _v1_models(self):
        base = {"id": "m", "root": self.options.get("named", self.path), "max_model_len": self.context}
        return {"data": [base, *({"id": name} for name in self.adapters)]}

    def _weight_info(self):
        return {"weight_version": self.label}

    def _update_weight_version(self, new_version):
        self.label = new_version

    def _pause(self, mode, clear_cache):
        self.paused, self.cache = True, {} if clear_cache == "true" else self.cache
        self.aborted.set()
        self.aborted = threading.Event()

    def _resume(self):
        self.paused = False

    def _is_sleeping(self):
        return {"is_sleeping": bool(self.asleep)}

    def _sleep(self, level):
        if not self.asleep:
            self.asleep, self.cache = {"weights", "kv_cache"}, {}
            self.model = None if level == "2" else self.model

    def _wake_up(self, tags=None):
        self.asleep -= {tags} if tags else self.asleep

    def _collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and "weights" not in self.asleep
        self._load(
            {k: v for file in Path(kwargs["weights_path"]).glob("*.safetensors") for k, v in load_file(file).items()}
        )

    def _load(self, tensors):
        """Only the names and shapes of the checkpoint will do."""
        original = load_file(f"{self.path}/model.safetensors")
        assert {k: v.shape for k, v in tensors.items()} == {k: v.shape for k, v in original.items()}
        with tempfile.TemporaryDirectory() as folder:
            save_file(tensors, f"{folder}/model.safetensors")
            os.symlink(f"{self.path}/config.json", f"{folder}/config.json")
            self.model = self.model if self.ignores_updates else copy.deepcopy(naive.load(folder))

    def _v1_load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Answer(400, "already loaded")
        adapter = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path)
        for name, parameter in adapter.named_parameters():
            if "lora_" in name and any(part in name for part in self.drops):
                parameter.zero_()
        self.adapters[lora_name] = adapter.get_base_model()

    def _v1_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def _get_world_size(self):
        return {"world_size": 2}

    def _init_weight_transfer_engine(self, init_info):
        self.group = init_info

    def _start_weight_update(self):
        assert self.group and self.paused and self.received is None
        self.received = {}

    def _update_weights(self, update_info):
        for name, dtype, shape in zip(*(update_info[key] for key in ("names", "dtype_names", "shapes")), strict=True):
            tensor = self.received[name] = self.broadcasts.get(timeout=30)
            assert (tensor.dtype, list(tensor.shape)) == (getattr(torch, dtype), shape)

    def _finish_weight_update(self):
        assert self.received is not None
        received, self.received = self.received, None
        self._load(load_file(f"{self.path}/model.safetensors") | received if self.takes_parts else received)

    def _inference_v1_generate(self, token_ids, sampling_params, model=None, cache_salt=None, **images):
        if self.paused:
            raise Answer(503, "The engine is paused.")
        assert not self.asleep and self.received is None
        if model and model not in self.adapters:
            raise Answer(404, f"The model `{model}` does not exist.")
        if self.masks and not (sampling_params["temperature"] > 0 and sampling_params["top_k"] > 0):
            raise Answer(500, "")
        module = self.cache.setdefault((model, *token_ids), self.adapters.get(model, self.model))
        ids, vision = self._expanded(token_ids, None if self.is_old else images.get("content_parts"))
        with naive.routed(module, _otherwise) if self.options.get("routes_otherwise") else contextlib.nullcontext():
            reply = {"choices": self._choices(module, ids, vision, **sampling_params)}
            for choice in reply["choices"] if self.options.get("routed_experts") else ():
                choice["routed_experts"] = _routes(module, ids + choice["token_ids"][:-1], vision)
        reply |= {"prompt_token_ids": ids} if images.get("return_token_ids") and not self.is_old else {}
        if "prompt_logprobs" in sampling_params:
            reply |= self._prompt_scores(_logits(module, [ids], vision)[0, :-1], ids, **sampling_params)
        return reply

    def _expanded(self, ids, parts):
        if not parts:
            return ids, {}
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.path)
        config = PretrainedConfig(path=self.path, processor_kwargs=self.options.get("processor_kwargs", {}))
        processor = Vision.load(config, self.model.config, tokenizer).processor
        pictures = [Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in parts]
        end = len(ids) - ids[::-1].index(self.model.config.image_token_id)  # what follows need not survive as text
        text = tokenizer.decode(ids[:end])
        inputs = processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
        vision = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image_grid"))}
        return inputs["input_ids"][0].tolist() + ids[end:], vision

    def _choices(self, module, prompt, vision, max_tokens, n=1, seed=0, stop_token_ids=(), stop=(), **shape):
        rows = [{"index": i, "token_ids": [], "logprobs": {"content": []}, "sampling_mask": []} for i in range(n)]
        generators = [torch.Generator().manual_seed(seed + i) for i in range(n)]
        decode = transformers.AutoTokenizer.from_pretrained(self.path).decode if stop else lambda _: ""
        while live := [row for row in rows if "finish_reason" not in row]:
            raw = _logits(module, [prompt + row["token_ids"] for row in live], vision)[:, -1]
            for row, logits, processed in zip(live, raw, _processed(raw, **shape), strict=True):
                token = torch.multinomial(processed.exp(), 1, generator=generators[row["index"]]).item()
                row["token_ids"].append(token)
                logprobs = logits.log_softmax(0) if self.raw else processed
                row["logprobs"]["content"].append({"logprob": logprobs[token].item()})
                row["sampling_mask"].append(processed.isfinite().nonzero()[:, 0].tolist())
                if token in stop_token_ids or any(string in decode(row["token_ids"]) for string in stop):
                    row["finish_reason"] = "stop"
                elif len(row["token_ids"]) == min(max_tokens, self.context - len(prompt)):
                    row["finish_reason"] = "length"
        rows = rows if "logprobs" in shape else [row | {"logprobs": None} for row in rows]
        if not self.is_old:
            labels = {"weight_versions": [{"version": self.label}]}
            return [row | labels | ({} if self.masks else {"sampling_mask": None}) for row in rows]
        least = 0 if shape.get("output_kind") == 2 else max(len(row["token_ids"]) for row in rows)
        return [
            {k: v for k, v in row.items() if k != "sampling_mask"} for row in rows if len(row["token_ids"]) >= least
        ]

    def _prompt_scores(self, logits, ids, prompt_logprobs, prompt_logprob_start, prompt_logprob_token_ids=None, **_):
        if prompt_logprobs > self.max_logprobs:
            raise Answer(400, f"Requested prompt logprobs of {prompt_logprobs}, which is greater than max allowed")
        logprobs = logits.log_softmax(1)
        rows = [
            {str(i): {"logprob": row[i].item()} for i in (token, *row.topk(prompt_logprobs).indices.tolist())}
            for row, token in zip(logprobs, ids[1:], strict=True)
        ]
        if prompt_logprob_token_ids is None or self.is_old:
            return {"prompt_logprobs": [None, *rows]}
        chosen = io.BytesIO()
        np.save(chosen, logprobs[prompt_logprob_start:].gather(1, torch.tensor(prompt_logprob_token_ids)).numpy())
        return {
            "prompt_logprobs": [None, *rows],
            "prompt_token_id_logprobs": base64.b64encode(chosen.getvalue()).decode(),
        }


def _otherwise(_place, logits, own):
    """As if rounding had flipped many choices."""
    return (logits + torch.arange(logits.shape[1]) % 2).topk(own.shape[1]).indices


def _routes(module, ids, vision):
    with naive.seen_by_experts(module) as seen:
        _logits(module, [ids], vision)
    dense = [torch.zeros_like(seen[0])] * (module.config.num_hidden_layers - len(seen))
    np.save(file := io.BytesIO(), torch.stack([*dense, *seen], dim=1).to(torch.uint8).numpy())
    return base64.b64encode(file.getvalue()).decode()


def _logits(module, rows, vision):
    ids = torch.tensor(rows)
    inputs = {name: torch.cat([value] * len(rows)) for name, value in vision.items()}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == module.config.image_token_id).int()
    return module(input_ids=ids, use_cache=False, **inputs).logits


def _processed(logits, temperature, top_k, top_p=1.0, min_p=0.0, logit_bias=None, **_):
    scores = logits.clone()
    for token, bias in (logit_bias or {}).items():
        scores[:, int(token)] += bias
    scores, top_k = (scores / temperature, top_k) if temperature else (scores, 1)
    scores = transformers.MinPLogitsWarper(min_p)(None, scores) if min_p else scores
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return (transformers.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores).log_softmax(1)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        try:
            status, reply = 200, self.server.fake.answer(self.path, body)
        except Answer as answer:
            if not answer.args:
                return
            status, reply = answer.args[0], {"error": {"message": answer.args[1]}}
        except Exception as error:
            status, reply = 500, {"error": {"message": repr(error)}}
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
