"""The pictures of a job's rows: how they are read, how the trainer gets them, and how many tokens they take."""

import hashlib
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.features import Picture
from trainboost_cli.job.rendering import Template
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_kit.compat.transformers import count_picture_tokens
from trainboost_kit.data.data_loss import LossReason
from trainboost_kit.data.fields import Example
from trainboost_kit.data.picture_files import open_picture
from trainboost_kit.data.pictures import IMAGES, Pictures

_SIDEWAYS, _ORIENTATION = (5, 6, 7, 8), 0x112  # in EXIF
_FRAME_TOKENS = 16  # more than any processor puts around a picture's own


def settings_for(job: Job, processor: Any, problem: str | None) -> Pictures:
    store = Path(datasets.config.HF_DATASETS_CACHE, "trainboost", "pictures")
    token = str(getattr(processor, "image_token", None) or Pictures.token)
    return Pictures(store, token, job.image_column, job.fetch_images, problem)


def paths_in(rows: datasets.Dataset) -> Iterable[str]:
    return (path for paths in (rows[IMAGES] if IMAGES in rows.column_names else ()) for path in paths)


def stamp(paths: Iterable[str]) -> str:
    """A hash of the files' sizes and times, which changes whenever a file may have. It reads no file."""
    found = hashlib.sha256()
    for path in map(Path, paths):
        facts = path.stat() if path.exists() else None
        found.update(repr(facts and (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode())
    return found.hexdigest()


def digest(paths: Iterable[str]) -> str:
    """A hash of the files' content, in order. It is empty if there are none."""
    each_file = b"".join(hashlib.sha256(Path(path).read_bytes()).digest() for path in paths)
    return hashlib.sha256(each_file).hexdigest() if each_file else ""


def for_trainer(job: Job, rows: Any) -> Any:
    """The rows with their pictures decoded on access, or without that column if the job has no pictures."""
    if IMAGES not in (rows.column_names or ()):
        return rows
    kind = Picture() if job.data_rules > 1 else datasets.Image()
    return rows.cast_column(IMAGES, datasets.List(kind)) if job.has_pictures else rows.remove_columns(IMAGES)


def undecoded(rows: Any) -> Any:
    for name, kind in (rows.features or {}).items():
        if isinstance(kind, datasets.Image):
            rows = rows.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(kind, "feature", None), datasets.Image):
            rows = rows.cast_column(name, datasets.List(datasets.Image(decode=False)))
    return rows


def check_job(job: Job) -> None:
    """The trainer would refuse these only once the weights are loaded."""
    for flag in ("packing", "padding_free", "precompute_ref_log_probs"):
        if getattr(job.args, flag, False):
            raise ConfigurationError(f"TRL has no --{flag} for rows with pictures. Drop it: padding is removed anyway.")
    if job.adapter and not job.adapter.as_saved:
        raise ConfigurationError(f"{job.adapter.name} adapts the language model alone. Run `trainboost merge` first.")


class PictureLengthCheck:
    """Finds the rows in which --max_length would cut a picture. The model can't run those."""

    def __init__(self, processor: Any, template: Template | None, limit: int) -> None:
        self._processor, self._template, self._limit = processor, template, limit
        self._count = cache(partial(count_picture_tokens, processor))
        self.reason = LossReason(f"There is a picture which --max_length {limit} would cut in", "Raise it.")

    def cuts(self, example: Example) -> bool:
        if not (paths := example.get(IMAGES)):
            return False
        processor = self._processor
        text = next(example[name] for name in ("messages", "prompt", "text") if name in example)
        if isinstance(text, list):
            if self._template is None:  # the job is refused for that
                return False
            text = self._template.render(text, example)
        most = len(tokenizer_of(processor)(text, verbose=False)["input_ids"])
        if most + self.tokens_in(example) + len(paths) * _FRAME_TOKENS <= self._limit:
            return False
        images = [[open_picture(Path(path)) for path in paths]]
        ids = processor(images=images, text=[text], add_special_tokens=False)["input_ids"][0]
        return tokenizer_of(processor).convert_tokens_to_ids(self._token) in list(ids[self._limit :])

    def tokens_in(self, example: Example) -> int:
        """The number of tokens that its pictures take."""
        return sum(self._count(*_size(path)) for path in example.get(IMAGES, ()))

    @property
    def _token(self) -> str:
        """The image token. The tokenizer's comes first: Gemma's processor uses that name for the start marker."""
        return str(getattr(tokenizer_of(self._processor), "image_token", None) or self._processor.image_token)

    def __repr__(self) -> str:
        return repr((self._limit, self._processor.to_json_string(), self._processor.image_processor))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._processor, self._template, self._limit)


class PictureTokens:
    """Replaces each picture with as many padding tokens as it will take, so that rows can be measured as text."""

    def __init__(self, processor: Any) -> None:
        self._processor, self.filler = processor, tokenizer_of(processor).pad_token
        self._count = cache(partial(count_picture_tokens, processor))
        self.largest: tuple[int, list[str]] = 0, []
        """The most tokens that one row's pictures take, and those pictures."""
        self.first: str | None = None
        self.most_pixels = 0
        """The most decoded pixels in one row's pictures."""

    def as_text(self, rows: datasets.Dataset) -> datasets.Dataset:
        rows = undecoded(rows)
        features = datasets.Features({name: kind for name, kind in rows.features.items() if name != IMAGES})
        return datasets.Dataset.from_list([features.encode_example(self._row(row)) for row in rows], features)

    def pixels(self) -> int:
        """The number of values that the vision tower gets for the `largest` row."""
        if not (pictures := [open_picture(Path(path)) for path in self.largest[1]]):
            return 0
        return self._processor.image_processor([pictures], return_tensors="pt")["pixel_values"].numel()

    def _row(self, row: Example) -> Example:
        paths = [each["path"] for each in row.pop(IMAGES)]
        sizes = [*map(_size, paths)]
        counts = [self._count(*size) for size in sizes]
        self.most_pixels = max(self.most_pixels, sum(height * width for height, width in sizes))
        self.first, self.largest = self.first or next(iter(paths), None), max(self.largest, (sum(counts), paths))
        fillers = (self.filler * count for count in counts)
        for name in row.keys() & {"messages", "prompt", "text"}:
            if isinstance(row[name], str):
                row[name] = "".join(fillers) + row[name].replace(str(self._processor.image_token), "")
            for message in row[name] if isinstance(row[name], list) else ():
                for part in message["content"] if isinstance(message["content"], list) else ():
                    part |= {"type": "text", "text": next(fillers)} if part["type"] == "image" else {}
        return row


def _size(path: str) -> tuple[int, int]:
    """Height and width, from the file's header."""
    from PIL import Image

    with Image.open(path) as image:
        is_sideways = "exif" in image.info and image.getexif().get(_ORIENTATION) in _SIDEWAYS
        return image.size if is_sideways else image.size[::-1]
