"""What an agent loop returns, and its conversion to the installed verl's type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import in_verl, prompts

if TYPE_CHECKING:
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput


@dataclass(kw_only=True)
class AgentOutput:
    """One trajectory, with the fields of the newest verl's `AgentLoopOutput`."""

    prompt_ids: Sequence[int]
    response_ids: Sequence[int]
    # 1 for a token that the model wrote, 0 for one that a tool or the environment did.
    response_mask: Sequence[int]
    response_logprobs: Sequence[float] | None = None
    # With a score here, verl does not call the reward function.
    reward_score: float | None = None
    num_turns: int = 0
    metrics: Any = field(default_factory=dict)
    extra_fields: dict[str, Any] = field(default_factory=dict)
    multi_modal_data: dict[str, Any] | None = None
    routed_experts: Any = None
    mm_processor_kwargs: dict[str, Any] | None = None
    mm_processor_output: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if len(self.prompt_ids) == 0:
            raise ValueError("AgentOutput.prompt_ids is empty, and verl cannot train on that.")
        for name in ("response_mask", "response_logprobs"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.response_ids):
                raise ValueError(
                    f"AgentOutput.{name} has {len(values)} entries for {len(self.response_ids)} response_ids. "
                    "Give each token one; a tool's tokens get 0."
                )


def to_native(output: AgentOutput, prompt_length: int, response_length: int, pad_token: int) -> AgentLoopOutput:
    values = {name: value for name, value in vars(output).items() if value is not None}
    # The response was sampled from this prompt, so it is too late to cut.
    values["prompt_ids"] = prompts.fit(list(output.prompt_ids), prompt_length, "error")
    for name in values.keys() & {"response_ids", "response_mask", "response_logprobs"}:
        # An abort can leave the response empty, which verl cannot batch. It becomes one masked token.
        values[name] = list(values[name][:response_length]) or [pad_token if name == "response_ids" else 0]
    if output.routed_experts is not None:
        values["routed_experts"] = output.routed_experts[: len(output.prompt_ids) + response_length]
    return in_verl.build_output({**values, "multi_modal_data": dict(output.multi_modal_data or {})})
