"""Checks an export against the trained model: in llama.cpp, or failing that by reading the file back."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gguf
import torch

from trainboost import TrainboostError
from trainboost_kit.contracts.head import Model
from trainboost_kit.host.progress import phase
from trainboost_kit.models.generation import stop_tokens
from trainboost_kit.models.saved import SavedModel
from trainboost_peft.exporting.chat import Chat, Messages, as_dicts
from trainboost_peft.exporting.comparison import TOP_K, Comparison, Sample, TopK, compare, log_probs
from trainboost_peft.exporting.llama_cpp import Server
from trainboost_peft.gguf.links import Link
from trainboost_peft.gguf.vocabulary import SAMPLE

PROMPTS = ("What is the capital of France?", "Say in two sentences why the sky is blue.")

_ANSWER_TOKENS = 24
_BLANKS = " \t\n▁"  # added tokens of only these would merge with their neighbours, so the sample tests them
# The limits of the error and the divergence. On rounded weights, llama.cpp also rounds the activations to 8 bits.
_LIMITS = {"16 bits": (0.05, 0.02), "8 bits": (0.2, 0.1), "fewer bits": (1.0, 1.0)}


class Checker:
    def __init__(self, model: Model, chat: Chat, stops: Sequence[int], prompts: Sequence[str], has_base: bool) -> None:
        self._model, self._chat, self._stops, self._has_base = model, chat, stops, has_base
        self._prompts = [chat.encode([("user", each)]) for each in prompts]
        self._samples: list[Sample] = []
        self._seen: dict[tuple[int, ...], list[dict[str, Any]]] = {}
        self.answer = ""
        """The file's answer to the first prompt."""
        self.context = 2 * max(map(len, (*self._prompts, chat.encode(self._conversations()[-1])))) + _ANSWER_TOKENS

    def in_llama_cpp(self, server: Server, precision: str) -> Comparison:
        self._seen.clear()
        for messages in self._conversations():
            text = server.ask("/apply-template", messages=as_dicts(messages))["prompt"]
            self._check_chat(messages, server.ask("/tokenize", content=text, add_special=True)["tokens"])
        self._check_added(server.ask("/tokenize", content=self._added_tokens())["tokens"])
        ids = self._chat.tokenizer(SAMPLE, add_special_tokens=False)["input_ids"]
        if (text := server.ask("/detokenize", tokens=ids)["content"]).strip() != SAMPLE:
            raise _mismatch(f"llama.cpp spells a sample's tokens as {text!r}")
        for stop in self._stops:
            forced = server.next_token(self._prompts[0], logit_bias=[[stop, 1e4]])
            if forced["stop_type"] != "eos":
                raise _mismatch(f"llama.cpp doesn't stop at {self._chat.tokenizer.decode([stop])!r}")
        rows, answers = [], [self._answer(server, prompt) for prompt in self._prompts]
        self.answer = self._chat.tokenizer.decode(answers[0], skip_special_tokens=True)
        if not self._samples:  # every file is then asked about the same tokens
            self._run_model([*map(Sample, self._prompts, answers)])
        for prompt, answer in self._samples:
            rows += [self._top_k(server, prompt + answer[:end]) for end in range(len(answer))]
        width = min(map(len, rows))
        tokens, values = ([[each[key] for each in row[:width]] for row in rows] for key in ("id", "logprob"))
        return self._judge(TopK(torch.tensor(tokens), torch.tensor(values)), precision)

    @phase("Reading the file back")
    def read_back(self, path: Path, precision: str) -> Comparison:
        model, tokenizer = SavedModel(str(path)).load(device_map="cpu")
        for messages in self._conversations():
            self._check_chat(messages, Chat(tokenizer, self._chat.form).encode(messages))
        self._check_added(tokenizer(self._added_tokens(), add_special_tokens=False)["input_ids"])
        if lost := set(self._stops) - set(stop_tokens(model.generation_config)):
            raise _mismatch(f"the file doesn't stop at {self._chat.tokenizer.decode([min(lost)])!r}")
        answer = self._chat.tokenizer(" ".join(PROMPTS), add_special_tokens=False)["input_ids"][:_ANSWER_TOKENS]
        self._run_model([Sample(prompt, answer) for prompt in self._prompts])
        best = log_probs(model, self._samples).topk(min(TOP_K, self._trained.shape[1]))
        return self._judge(TopK(best.indices, best.values), precision)

    def _answer(self, server: Server, prompt: list[int]) -> list[int]:
        answer: list[int] = []
        while len(answer) < _ANSWER_TOKENS and not set(answer[-1:]) & set(self._stops):
            answer.append(self._top_k(server, prompt + answer)[0]["id"])
        return answer

    def _top_k(self, server: Server, text: list[int]) -> list[dict[str, Any]]:
        """The server fails on a token that is half a character. An empty grammar avoids that, and keeps the top k."""
        if (key := tuple(text)) not in self._seen:
            answer = server.next_token(text, n_probs=TOP_K, grammar='root ::= ""')
            self._seen[key] = answer["completion_probabilities"][0]["top_logprobs"]
        return self._seen[key]

    def _run_model(self, samples: list[Sample]) -> None:
        self._samples, self._trained, self._untrained = samples, log_probs(self._model, samples), None
        if self._has_base:
            with self._model.disable_adapter():
                self._untrained = log_probs(self._model, samples)

    def _judge(self, file: TopK, precision: str) -> Comparison:
        result, (error, divergence) = compare(file, self._trained, self._untrained), _LIMITS[precision]
        # Rounding adds noise, but leaves the adapter's effect. An adapter that was lost or misplaced has none.
        has_effect = (result.base_divergence or 0) > 1e-3
        is_lost = has_effect and precision != "fewer bits" and (result.effect_error or 0) > 0.5
        if is_lost or not (result.error <= error and result.divergence <= divergence):
            cure = "Try --quant F32, or `trainboost merge`." if precision == "16 bits" else "Give --quant more bits."
            raise TrainboostError(
                f"The file answers differently, so nothing was saved. Its logits are off by {result.error:.0%} of "
                f"their spread. {cure}\n{result}"
            )
        return result

    def _conversations(self) -> list[Messages]:
        added = [each.content for each in self._chat.tokenizer.added_tokens_decoder.values() if not each.special]
        question = f"{SAMPLE} {' a '.join(each for each in added[-4:] if each.strip(_BLANKS))} b"
        return [[("user", PROMPTS[0])], [("user", PROMPTS[0]), ("assistant", "Paris."), ("user", question)]]

    def _added_tokens(self) -> str:
        rows, added = len(self._model.get_input_embeddings().weight), self._chat.tokenizer.added_tokens_decoder
        return "".join(token.content for index, token in added.items() if index < rows and token.content.strip(_BLANKS))

    def _check_added(self, found: list[int]) -> None:
        wanted = self._chat.tokenizer(self._added_tokens(), add_special_tokens=False)["input_ids"]
        self._check_ids("the added tokens", wanted, found)

    def _check_chat(self, messages: Messages, found: list[int]) -> None:
        # llama.cpp gives templates today's date.
        if found != self._chat.encode(messages, date_string=time.strftime("%d %b %Y")):
            self._check_ids("a rendered chat", self._chat.encode(messages), found)

    def _check_ids(self, what: str, wanted: list[int], found: list[int]) -> None:
        if wanted != found:
            at = next(index for index, (a, b) in enumerate(zip([*wanted, -1], [*found, -2], strict=False)) if a != b)
            ours, theirs = (self._chat.tokenizer.convert_ids_to_tokens(each[at : at + 4]) for each in (wanted, found))
            raise _mismatch(f"in {what}, the trained tokenizer gives {ours} where the file gives {theirs}")


def read_lora_back(path: Path, layers: Iterable[tuple[Any, Link]]) -> None:
    """Each pair's product, scaled as llama.cpp does, must be PEFT's update."""
    reader = gguf.GGUFReader(path)
    stored = {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}
    for layer, link in layers:
        down, up = (stored[f"{link.name}.lora_{side}"] for side in "ab")
        found = link.to_model(up @ down) * reader.fields["adapter.lora.alpha"].contents() / len(down)
        if (found - (wanted := layer.get_delta_weight("default"))).norm() > 0.02 * wanted.norm():
            raise _mismatch(f"the update to {link.name} differs")


def _mismatch(cause: str) -> TrainboostError:
    return TrainboostError(
        f"Nothing was saved: {cause}. `trainboost merge` gives a model for other programs to convert."
    )
