"""A project that reaches into the kept verl's vLLM classes, from a setup hook of its own."""

import os

import ray


def note(text):
    with open(os.environ["NOTES"], "a") as notes:
        print(text, file=notes)


def own_server():
    from verl.workers.rollout.vllm_rollout import vllm_async_server as module

    given = module.vLLMHttpServer

    class Server(getattr(given, "__ray_actor_class__", given)):
        def _preprocess_engine_kwargs(self, options):
            options["max_logprobs"] = 7

        async def run_server(self, args):
            await super().run_server(args)
            assert (args.max_logprobs == 7) == hasattr(super(), "_preprocess_engine_kwargs")
            note(f"started with {type(self.engine).__name__}")

        async def generate(self, prompt_ids, sampling_params, request_id, **pictures):
            output = await super().generate(prompt_ids, sampling_params, request_id, **pictures)
            note(f"answered with {type(output).__module__}")
            return output

    module.vLLMHttpServer = ray.remote(Server) if hasattr(given, "remote") else Server


def own_rollout():
    from verl.workers.rollout import vllm_rollout as package

    class Rollout(package.vLLMRollout):
        def generate_sequences(self, prompts):
            (draft,) = self.inference_engine.generate([{"prompt_token_ids": [1, 2]}], self.sampling_params)
            output = super().generate_sequences(prompts)
            note(f"{os.environ['RANK']} {list(draft.outputs[0].token_ids)} {output.batch['responses'].tolist()}")
            return output

    package.vLLMRollout = Rollout
