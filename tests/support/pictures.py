"""Rows with pictures, and a loop that reads them."""

import io
from importlib.util import find_spec

import pytest

from verl_compat import AgentLoop, AgentOutput

needs_vision = pytest.mark.skipif(
    not (find_spec("torchvision") and find_spec("qwen_vl_utils")), reason="needs torchvision and qwen-vl-utils"
)
COLOURS = ("red", "blue", "white", "green")


def picture(colour, size=(112, 112)):
    from PIL import Image

    return Image.new("RGB", size, colour)


def row(index, pictures=1, size=(112, 112), **columns):
    files = [io.BytesIO() for _ in range(pictures)]
    for number, file in enumerate(files):
        picture(COLOURS[(index + number) % len(COLOURS)], size).save(file, "PNG")
    return {
        "data_source": "letters",
        "prompt": [{"role": "user", "content": "<image>" * pictures + "Say."}],
        # Joining a table of text to one with pictures gives None.
        "images": [{"bytes": file.getvalue()} for file in files] or (None if index % 2 else []),
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"index": index},
        **columns,
    }


def write_rows(file, rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return str(file)


class Looks(AgentLoop):
    async def run(self, sampling_params, **row):
        prompt_ids, media = await self.encode(row)
        response = await self.generate(prompt_ids, sampling_params, **media)
        return AgentOutput(
            prompt_ids=prompt_ids,
            response_ids=response.token_ids,
            response_mask=[1] * len(response.token_ids),
            response_logprobs=response.log_probs,
            multi_modal_data=media,
        )
