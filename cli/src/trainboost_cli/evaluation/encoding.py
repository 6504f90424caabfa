"""Turns a row into the tokens of one model, in the form that it was trained on."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, get_training_chat_template
from trl.data_utils import common_prefix_length

from trainboost_cli.evaluation.rows import Row
from trainboost_cli.job.message_masks import mask_context_messages
from trainboost_cli.job.rendering import SIDES, Template, start_token, turns_of, without_start
from trainboost_cli.job.served_answers import ServedAnswers
from trainboost_cli.job.template_kwargs import TEMPLATE_KWARGS
from trainboost_cli.job.turn_trees import TurnTrees
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.toolbox import Toolbox
from trainboost_cli.run.answers import encode_prompt
from trainboost_cli.run.episodes import Agent
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import WEIGHT_KEY
from trainboost_kit.data.picture_files import open_picture
from trainboost_kit.data.pictures import IMAGES
from trainboost_kit.data.row_keys import text_of
from trainboost_kit.data.shapes import as_lines
from trainboost_kit.data.turns import as_messages
from trainboost_kit.models.files import context_length, count_positions
from trainboost_kit.models.training_record import PromptForm

_ANSWERS = ("completion", "chosen", "rejected")
_HEADING = re.compile(r"\s*((?:#+ )?[^\W\d][\w ]{0,20}:)")  # as in "Question:" or "### Instruction:"


class Settings(NamedTuple):
    max_new_tokens: int = 256
    batch_size: int = 32
    system: str | None = None
    shots: Sequence[Row] = ()
    max_length: int | None = None
    assistant_only_loss: bool = False
    template_kwargs: Mapping[str, Any] = {}
    """Defaults, for the rows that have none."""
    toolbox: Toolbox | None = None
    max_tool_calling_iterations: int | None = None


class Tokens(NamedTuple):
    ids: list[int]
    is_scored: list[bool]
    inputs: Any = None
    """All that the model takes, if there are pictures."""


class Encoder:
    """With no `form`, a row is rendered as training would render it."""

    def __init__(self, processor: Any, config: PreTrainedConfig, form: PromptForm | None, settings: Settings) -> None:
        self.processor, self.tokenizer, self.settings = processor, tokenizer_of(processor), settings
        self.context = context_length(config.get_text_config())
        self.positions = count_positions(config.get_text_config())
        self._form, self._start, self.end_of_turn = form, start_token(processor), None
        toolbox = settings.toolbox
        self.agent = Agent(processor, config, toolbox, settings.max_tool_calling_iterations) if toolbox else None
        needs_marks, marked = settings.assistant_only_loss and processor.chat_template, None
        with suppress(ValueError):  # TRL can't tell the answers, so turn trees will
            marked = get_training_chat_template(processor, require_prefix_preservation=False) if needs_marks else None
        self._template, self._served = Template(processor, marked), ServedAnswers(Template(processor, None))
        self._trees = TurnTrees(processor, marked, settings.assistant_only_loss, None)
        with suppress(Exception):  # there is no template, or it refuses the sample conversation
            self.end_of_turn = get_chat_template_end_of_turn_token_id(processor)
        # Worked examples in plain text are set apart by more line breaks than any of their answers has.
        breaks = (len(run) for shot in settings.shots for run in re.findall("\n+", (shot.reference or "").strip()))
        self._separator = "\n" * (1 + max(breaks, default=1))

    def render(self, row: Row) -> Example:
        """The example as messages or as text, after the system message and the worked examples."""
        example, shots = dict(row.example), [each.example for each in self.settings.shots]
        example[TEMPLATE_KWARGS] = {**self.settings.template_kwargs, **(example.get(TEMPLATE_KWARGS) or {})}
        if "prompt" not in example:
            return without_start(example, self._start)
        prompt, is_text = [*as_messages(example["prompt"], "user")], isinstance(example["prompt"], str)
        system = [prompt.pop(0)] if prompt[0]["role"] == "system" else as_messages(self.settings.system or [], "system")
        form = self._form or ("plain" if is_text else "chat")
        form = "chat" if self.agent or (example.get(IMAGES) and not is_text) else form
        example |= {"tools": self.agent.schemas} if self.agent else {}
        if form == "chat" and self.processor.chat_template:
            turns = [each for shot in shots for each in _turns(shot) if each["role"] != "system"]
            example |= {name: as_messages(example[name], "assistant") for name in _ANSWERS if name in example}
            example["prompt"] = system + turns + prompt
            if example.pop("messages", None) and not shots:  # the worked examples must not be scored
                example["messages"] = example["prompt"] + example["completion"]
            return example
        worked = (_as_text(shot["prompt"], form) + text_of(shot["completion"]).rstrip() for shot in shots)
        opening = as_lines([], text_of(system)) + "".join(each + self._separator for each in worked)
        example |= {name: text_of(example[name]) for name in _ANSWERS if name in example}
        example |= {"prompt": opening + _as_text(example["prompt"] if is_text else prompt, form)}
        example.pop("messages", None)
        return without_start(example, self._start)

    def prompt(self, example: Example) -> Tokens:
        if example.get(IMAGES):
            return self._encode(self._text(example, None), example)
        return Tokens(encode_prompt(self.processor, example, "plain" if _is_text(example) else "chat"), [])

    def stops(self, row: Row, example: Example) -> list[str]:
        """The texts with which a model that doesn't end its answer would begin another example."""
        if not _is_text(example):
            return []
        heading = _HEADING.match(text_of(row.example["prompt"]))
        stops = [self._separator] if self.settings.shots else []
        stops += [f"\n{heading[1]}"] if heading else []
        return [each for each in stops if each not in (row.reference or "").strip()]

    def options(self, example: Example, options: Sequence[str]) -> list[Tokens]:
        """Each option follows the prompt, with no end token."""
        prompt = self._text(example, None)
        if _is_text(example) and not prompt[-1:].isspace():
            options = [each if each[0].isspace() else f" {each}" for each in options]
        return self._after(prompt, [prompt + each for each in options], example)

    def pair(self, example: Example) -> list[Tokens]:
        """As `dpo` trains them. Empty if no one text holds a side's answers on their served contexts."""
        if not (served := example if _is_text(example) else self._served(example)):
            return []
        wholes = [self._text(served, served[side]) for side in SIDES]
        return self._after(self._text(example, None), wholes, example)

    def trained(self, example: Example) -> list[Tokens]:
        """The documents of the row, uncut, with the tokens that `train` would take its loss on."""
        if "input_ids" in example:
            ids = example["input_ids"]
            masks = [example[name] for name in ("completion_mask", "assistant_masks") if name in example]
            masks.append([each != IGNORE_INDEX for each in example.get("labels") or ids])
            is_scored = [*map(all, zip(*masks, strict=True))]
            ends = accumulate(example.get("seq_lengths", [len(ids)]), initial=0)
            return [Tokens(ids[start:end], is_scored[start:end]) for start, end in pairwise(ends)]
        if whole := example.get("messages") or example.get("text"):
            example = example | {"prompt": whole[:0], "completion": whole, "messages": None}
        example = example | {"chosen": None, "rejected": None}
        if not example.get(IMAGES) and self._trees.needs_tree(example):
            branches = (branch for *_, branch in self._trees.branches(example))
            return [Tokens(ids, [each != IGNORE_INDEX for each in labels]) for ids, labels in branches]
        (tokens,) = self._after(self._text(example, None), [self._text(example, example["completion"])], example)
        masks, turns = [tokens.is_scored], turns_of(example)
        if turns and self.settings.assistant_only_loss and not tokens.inputs:
            options = {"chat_template": self._template.text, "tools": example.get("tools"), **example[TEMPLATE_KWARGS]}
            found = self.tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True, **options)
            masks.append(found["assistant_masks"])
        if any(WEIGHT_KEY in each for each in turns) and not tokens.inputs:
            row = example | {"input_ids": tokens.ids, "labels": tokens.ids}
            labels = mask_context_messages(row, self.processor, self._template.text)["labels"]
            masks.append([each != IGNORE_INDEX for each in labels])
        return [tokens._replace(is_scored=[*map(all, zip(*masks, strict=True))])]

    def _text(self, example: Example, answer: Any) -> str:
        """The prompt and a whole answer, or with None, what comes before any answer."""
        prompt, end = example.get("prompt", ""), self.tokenizer.eos_token or ""
        if isinstance(prompt, str):
            return prompt if answer is None else prompt + answer.removesuffix(end) + end
        kwargs = example[TEMPLATE_KWARGS] | {"add_generation_prompt": answer is None}
        turns = prompt + (answer or [])
        return self._template.render(turns, example | {TEMPLATE_KWARGS: kwargs}) if turns else ""

    def _after(self, prompt: str, wholes: Sequence[str], example: Example) -> list[Tokens]:
        """All are scored from the first token at which one differs from the prompt, since a token may span both."""
        first = self._encode(prompt, example).ids if prompt else []
        found = [self._encode(each, example) for each in wholes]
        start = min(common_prefix_length(first, each.ids) for each in found)
        return [each._replace(is_scored=[at >= start for at in range(len(each.ids))]) for each in found]

    def _encode(self, text: str, example: Example) -> Tokens:
        if not example.get(IMAGES):
            return Tokens(self.tokenizer(text, add_special_tokens=_is_text(example), verbose=False)["input_ids"], [])
        images = [[open_picture(Path(each)) for each in example[IMAGES]]]
        inputs = self.processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt")
        return Tokens(inputs["input_ids"][0].tolist(), [], inputs)


def _is_text(example: Example) -> bool:
    return isinstance(example.get("prompt", ""), str)


def _turns(example: Example) -> list[Any]:
    return as_messages(example["prompt"], "user") + as_messages(example["completion"], "assistant")


def _as_text(prompt: Any, form: PromptForm) -> str:
    if isinstance(prompt, str):
        return as_lines([prompt.rstrip("\n")], None) if form == "lines" else prompt
    turns = [text_of([each]) for each in prompt if each["role"] != "system"]
    return turns[0] if form == "plain" and len(turns) == 1 else as_lines(turns, None)
