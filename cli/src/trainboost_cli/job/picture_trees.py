"""Turn trees for rows with pictures, which TRL tokenises as it makes each batch. Each answer is a row of the batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from trl import prepare_multimodal_messages
from trl.data_utils import common_prefix_length

from trainboost_cli.job.rendering import Template, turns_of
from trainboost_cli.job.turn_trees import TurnTrees
from trainboost_cli.methods.trees import Branch
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.data.fields import Example
from trainboost_kit.data.pictures import IMAGES

_BY_TOKEN = {"input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids"}


@dataclass
class PictureTreeCollator:
    stock: Any
    trees: TurnTrees

    def __call__(self, examples: list[Example]) -> Any:
        name = next((each for each in ("messages", "prompt") if isinstance(examples[0].get(each), list)), None)
        rows = [each | {name: prepare_multimodal_messages(each[name], each[IMAGES])} for each in examples if name]
        if not any(are_trees := [*map(self.trees.needs_tree, rows)]):
            return self.stock(examples)
        texts, branches = zip(*chain.from_iterable(map(self._rows, examples, rows, are_trees)), strict=True)
        batch = replace(self.stock, assistant_only_loss=False, completion_only_loss=False, max_length=None)([*texts])
        for at, is_real in enumerate(batch["attention_mask"].bool()):
            ids = batch["input_ids"][at, is_real].tolist()
            batch["labels"][at, is_real] = torch.tensor(_labels_around_pictures(ids, branches[at]))
        for key in batch.keys() & _BY_TOKEN:
            batch[key] = batch[key][:, : self.stock.max_length]
        return batch

    def _rows(self, example: Example, row: Example, is_tree: bool) -> Iterator[tuple[Example, Branch]]:
        """Each as text with its pictures, and its labels."""
        messages, field = turns_of(row), self.stock.dataset_text_field
        if not is_tree:
            text = Template(self.stock.processor, self.stock.chat_template).render(messages, {})
            alone = self.stock([dict(example)])
            yield {field: text, IMAGES: example[IMAGES]}, Branch(*(alone[key][0].tolist() for key in Branch._fields))
        for at, turn, branch in self.trees.branches(row) if is_tree else ():
            parts = chain(*(each["content"] for each in messages[:at] if isinstance(each.get("content"), list)))
            yield {field: "".join(turn), IMAGES: [each["image"] for each in parts if each["type"] == "image"]}, branch


def _labels_around_pictures(ids: list[int], branch: Branch) -> list[int]:
    """The processor has made many tokens of each picture. What lies before and after them keeps its labels."""
    start = common_prefix_length(ids, branch.input_ids)
    end = common_prefix_length(ids[start:][::-1], branch.input_ids[start:][::-1])
    return branch.labels[:start] + [IGNORE_INDEX] * (len(ids) - start - end) + branch.labels[len(branch.labels) - end :]
