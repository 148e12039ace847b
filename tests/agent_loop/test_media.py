"""Pictures, from the installed verl's dataset to the request and the output, without Ray."""

import asyncio
from types import SimpleNamespace

import pytest
from one_engine import patches_undone
from pictures import Looks, needs_vision, picture, row, write_rows

from verl_compat import AgentOutput, register_agent_loop
from verl_compat.agent_loop import media, prompts
from verl_compat.agent_loop.registry import Bridge
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed import traits

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.1", "0.9.1")]


class Server:
    async def generate(self, request_id, **request):
        from verl.workers.rollout.replica import TokenOutput

        self.request = request
        return TokenOutput(token_ids=[1, 2])


class OwnDataset:
    """A project's class, which needs no qwen-vl-utils."""

    @classmethod
    async def process_vision_info(cls, messages, image_patch_size, config):
        return [part["image"] for part in messages[0]["content"] if "image" in part], None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from verl_compat.testing.model import write_vision_model

    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def llava(model):
    """A real processor that needs no torchvision. It gives each picture four tokens."""
    from transformers import AutoTokenizer, CLIPImageProcessor, LlavaProcessor

    tokenizer, sizes = AutoTokenizer.from_pretrained(model), {"size": 28, "crop_size": 28}
    options = {"patch_size": 14, "image_token": "<|image_pad|>", "chat_template": tokenizer.chat_template}
    return LlavaProcessor(CLIPImageProcessor(**sizes), tokenizer, **options)


def run(loop, config, processor, given, dataset_class=None):
    register_agent_loop("mine")(loop)
    server = Server()
    parts = {"server_manager": server, "tokenizer": processor.tokenizer, "processor": processor}
    bridge = Bridge(name="mine", trainer_config=SimpleNamespace(config=config), dataset_cls=dataset_class, **parts)
    output = asyncio.run(bridge.run({}, **given))
    return server.request, output, output.multi_modal_data.get("images" if traits.IMAGES_KEY else "image")


def asking(*parts, **columns):
    return {"raw_prompt": [{"role": "user", "content": [*parts, {"type": "text", "text": "Say."}]}], **columns}


def test_pictures_beside_the_messages_and_inside_them_give_the_same(config, llava):
    red = picture("red")
    beside = run(Looks, config, llava, asking({"type": "image"}, multi_modal_data={"image": [red]}))
    inside = run(Looks, config, llava, asking({"type": "image", "image": red}), OwnDataset)
    for request, output, trained in (beside, inside):
        assert request["image_data"] == trained == [red]
        assert request["prompt_ids"] == output.prompt_ids == beside[1].prompt_ids
        assert output.prompt_ids.count(llava.image_token_id) == 4


def test_text_has_no_media(config, llava):
    request, _, trained = run(Looks, config, llava, asking())
    assert "image_data" not in request and trained is None


@pytest.mark.parametrize(("forgotten", "advice"), [(0, r"generate\(..., \*\*media"), (1, "multi_modal_data=media")])
def test_a_loop_that_forgets_the_pictures_is_stopped(config, llava, forgotten, advice):
    class Forgets(Looks):
        async def run(self, sampling_params, **row):
            prompt_ids, pictures = await self.encode(row)
            await self.generate(prompt_ids, sampling_params, **(pictures if forgotten else {}))
            return AgentOutput(prompt_ids=prompt_ids, response_ids=[1], response_mask=[1])

    with pytest.raises(ValueError, match=advice):
        run(Forgets, config, llava, asking({"type": "image", "image": picture("red")}), OwnDataset)


def test_what_cannot_be_encoded_is_refused(config, llava):
    one = {"multi_modal_data": {"image": [picture("red")]}}
    with pytest.raises(ConfigError, match="places for 0 pictures, and 1 were found"):
        run(Looks, config, llava, asking(**one))
    with pytest.raises(ValueError, match="and not video"):
        run(Looks, config, llava, asking({"type": "video"}))
    config.data.truncation, config.actor_rollout_ref.rollout.prompt_length = "left", 8
    with pytest.raises(prompts.OverlongPromptError):
        run(Looks, config, llava, asking({"type": "image"}, **one))


def through_worker(config, processor, **given):
    """What verl's own loop would get."""

    async def run_loop(sampling_params, **row):
        return sampling_params, row

    worker = SimpleNamespace(config=config, processor=processor, _run_agent_loop=run_loop)
    with patches_undone():
        media.hold_worker(worker)
        return asyncio.run(worker._run_agent_loop({}, agent_name="single_turn_agent", **given))


def test_no_response_can_hold_a_placeholder(config, llava):
    params, _ = through_worker(config, llava, **asking())
    assert traits.BANS_PLACEHOLDERS if not params else params["logit_bias"][llava.image_token_id] == -100
    assert through_worker(config, None, **asking())[0] == {}


def test_verls_loops_refuse_what_they_would_leave_out(config, llava):
    with pytest.raises(ConfigError, match=r"A row has pictures, and verl has no processor .* It has none"):
        through_worker(config, None, **asking({"type": "image", "image": picture("red")}))
    if not traits.LOOPS_READ_VIDEO:
        with pytest.raises(UnavailableError, match="A row has video"):
            through_worker(config, llava, **asking({"type": "video"}))


@pytest.fixture
def dataset(config, tokenizer, tmp_path):
    from verl.utils.dataset.rl_dataset import RLHFDataset

    def read(rows, processor):
        config.data.filter_overlong_prompts = False
        file = write_rows(tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet", rows)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
            patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
            return RLHFDataset(file, processor.tokenizer if processor else tokenizer, config.data, processor)

    return read


def test_a_processor_that_does_not_load_stops_a_job_with_pictures(config, dataset, tmp_path):
    from verl_compat.testing.model import write_vision_model

    broken = config.actor_rollout_ref.model.path = str(write_vision_model(tmp_path / "broken"))
    (tmp_path / "broken/preprocessor_config.json").write_text("{")
    prompts.check_dataset(dataset([row(0, pictures=0)], None), config)
    with pytest.raises(ConfigError, match=f"The column images has pictures.*{broken}. Its processor does not load"):
        prompts.check_dataset(dataset([row(0, pictures=0), row(1)], None), config)


@needs_vision
@pytest.mark.parametrize("inline", [False, True])
def test_qwens_pictures_from_verls_dataset(config, dataset, model, inline):
    from verl.utils import hf_processor

    processor = hf_processor(str(model))
    rows = dataset([row(0, pictures=2, size=(112, 56))], processor)
    given = rows[0]
    if inline:
        given = asking(*({"type": "image", "image": picture(colour, (112, 56))} for colour in ("red", "blue")))
    request, output, trained = run(Looks, config, processor, given, type(rows) if traits.IMAGES_KEY else None)
    shown = "<|vision_start|>" + "<|image_pad|>" * 8 + "<|vision_end|>"
    expected = f"<|im_start|>user\n{shown * 2}Say.<|im_end|>\n<|im_start|>assistant\n"
    assert processor.tokenizer.decode(output.prompt_ids) == expected
    assert request["image_data"] == trained
    assert [each.getpixel((0, 0)) for each in trained] == [(255, 0, 0), (0, 0, 255)]
    if not traits.IMAGES_KEY:
        assert through_worker(config, processor, **given)[1]["multi_modal_data"] == {"image": trained}
