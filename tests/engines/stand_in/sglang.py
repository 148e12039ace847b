"""The names that verl's SGLang server classes import, over our strict engine. SGLang itself needs a GPU.

As in SGLang, releasing or resuming memory twice is an error, and only `flush_cache` empties the prefix cache.
"""

import asyncio
import base64
import dataclasses
import itertools
import pickle
import sys
import types
import zlib

import torch
from fastapi import FastAPI, Request
from torch.distributed.tensor import DTensor

from verl_compat.testing.backend.engine import StrictEngine
from verl_compat.testing.backend.memory import EVERYTHING

__version__ = "0.5.5"
app = FastAPI()
state = types.SimpleNamespace(manager=None)


@dataclasses.dataclass(init=False)
class ServerArgs:
    node_rank: int = 0
    api_key: str | None = None
    enable_metrics: bool = False
    enable_lora: bool = False
    enable_weights_cpu_backup: bool = False

    def __init__(self, **arguments):
        vars(self).update(arguments)


class TokenizerManager:
    def __init__(self, arguments):
        if arguments.enable_lora:
            raise NotImplementedError("The stand-in serves no LoRA adapter.")
        self.arguments = arguments
        self.engine = StrictEngine(arguments.model_path, arguments.load_format)
        self.running, self.seeds, self.aborts = set(), itertools.count(), 0
        self.admitting = asyncio.Event()
        self.admitting.set()

    async def generate_request(self, request, _):
        if request.rid in self.running:
            raise ValueError(f"Request {request.rid} is running already.")
        await self.admitting.wait()
        self.running.add(request.rid)
        params, aborts, sampled, reason = request.sampling_params, self.aborts, [], "length"
        stream = self.engine.sample(request.input_ids, params, zlib.crc32(b"%d" % next(self.seeds)))
        for token, log_prob in itertools.islice(stream, params["max_new_tokens"]):
            sampled.append((log_prob, token, None))
            await asyncio.sleep(0)
            if token == self.engine.model.config.eos_token_id or self.aborts != aborts:
                reason = "stop" if self.aborts == aborts else "abort"
                break
        self.running.remove(request.rid)
        meta_info = {"output_token_logprobs": sampled, "finish_reason": {"type": reason}}
        yield {"output_ids": [token for _, token, _ in sampled], "meta_info": meta_info}

    async def release_memory_occupation(self, request, _):
        self.engine.release(request.tags or EVERYTHING, keep_weights=self.arguments.enable_weights_cpu_backup)

    async def resume_memory_occupation(self, request, _):
        self.engine.memory.resume(request.tags)

    async def flush_cache(self):
        self.engine.cache.clear()

    async def pause_generation(self, _):
        self.admitting.clear()
        self.aborts += 1
        while self.running:
            await asyncio.sleep(0)

    async def continue_generation(self, _):
        self.admitting.set()


@app.post("/release_memory_occupation")
@app.post("/resume_memory_occupation")
async def change_memory(request: Request):
    await getattr(state.manager, request.url.path[1:])(types.SimpleNamespace(**await request.json()), None)
    return {}


@app.get("/flush_cache")
async def flush_cache():
    await state.manager.flush_cache()
    return {}


@app.post("/update_weights_from_tensor")
async def load_weights(request: Request):
    (serialized,) = (await request.json())["serialized_named_tensors"]
    state.manager.engine.load_weights(pickle.loads(base64.b64decode(serialized)))
    return {}


async def update_weights(engine, params_batch, device_mesh_key, device_mesh):
    weights = {name: part.full_tensor() if isinstance(part, DTensor) else part.clone() for name, part in params_batch}
    if device_mesh[device_mesh_key].get_local_rank() == 0:
        request = {"serialized_named_tensors": [pickle.dumps(weights)], "load_format": None, "flush_cache": False}
        await engine.update_weights_from_tensor(types.SimpleNamespace(**request))


def launch_subprocesses(server_args):
    state.manager = TokenizerManager(server_args)
    return state.manager, None, {}


class Unused:
    """For names that verl imports and these tests do not reach."""

    def __init__(self, *_, **__):
        raise NotImplementedError("The stand-in for SGLang lacks this.")


REQUESTS = "ContinueGeneration Generate PauseGeneration ReleaseMemoryOccupation ResumeMemoryOccupation"
MODULES = {
    "distributed.parallel_state": dict.fromkeys(
        ("get_pp_group", "get_world_group", "init_distributed_environment", "init_model_parallel_group"), Unused
    ),
    "entrypoints.EngineBase": {"EngineBase": object},
    "entrypoints.engine": {"Engine": Unused},
    "entrypoints.http_server": {
        "ServerArgs": ServerArgs,
        "_GlobalState": types.SimpleNamespace,
        "_launch_subprocesses": launch_subprocesses,
        "app": app,
        "launch_server": Unused,
        "set_global_state": lambda _: None,
    },
    "entrypoints.openai.protocol": {"Tool": Unused},
    "function_call.function_call_parser": {"FunctionCallParser": Unused},
    "managers.io_struct": {
        f"{name}ReqInput": types.SimpleNamespace for name in (*REQUESTS.split(), "UpdateWeightsFromTensor")
    },
    "managers.tokenizer_manager": {"ServerStatus": types.SimpleNamespace(Up="up")},
    "sampling.sampling_params": {"SamplingParams": Unused},
    "server_args": {"ServerArgs": ServerArgs},
    "utils": dict.fromkeys(
        (
            *("MultiprocessingSerializer", "assert_pkg_version", "get_ip", "get_local_ip_auto", "get_open_port"),
            *("is_cuda", "kill_process_tree", "set_prometheus_multiproc_dir", "set_ulimit"),
        ),
        Unused,
    ),
    "weight_sync.utils": {"update_weights": update_weights, "_preprocess_tensor_for_update_weights": Unused},
}


def module_named(name):
    if name not in sys.modules:
        parent, _, leaf = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        setattr(module_named(parent), leaf, sys.modules[name])
    return sys.modules[name]


for path, names in MODULES.items():
    vars(module_named(f"{__name__}.srt.{path}")).update(names)

# Up to 0.7.0 verl's server asserts that it has a GPU. Nothing else is told so.
torch.cuda.is_available = lambda: sys._getframe(1).f_code.co_filename.endswith("async_sglang_server.py")
