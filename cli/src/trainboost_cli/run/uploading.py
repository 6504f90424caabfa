"""`--push_to_hub`. The trainer would upload all that lies in the output folder, so this sends a list of known files."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from trainboost import TrainboostError
from trainboost_cli.job.arguments import Job
from trainboost_cli.run.checkpoints import Checkpoints
from trainboost_cli.run.output import CARD, MODEL_FILES, STATE_FILES
from trainboost_cli.terminal import say
from trainboost_kit.compat.trainer import hub_api
from trainboost_kit.host.progress import phase
from trainboost_kit.patching.attributes import replacing

_STAGING = ".uploading-"
_PRIVATE = ("training_args.bin", "trainer_state.json")


class Uploads(TrainerCallback):
    """Build it before the trainer: it turns the trainer's own uploads off, and reads the token before that is wiped."""

    def __init__(self, job: Job) -> None:
        args, self._job = job.args, job
        self._folder, self._token, args.push_to_hub = Path(args.output_dir), args.hub_token, False
        self._name = args.hub_model_id or self._folder.absolute().name
        self._worker, self._last = ThreadPoolExecutor(1), Future[None]()
        self._last.set_result(None)
        if args.process_index:
            return
        for left in self._folder.glob(f"{_STAGING}*"):  # by a run that was killed
            shutil.rmtree(left)
        try:
            made = hub_api().create_repo(self._name, token=self._token, private=args.hub_private_repo, exist_ok=True)
        except Exception as error:
            raise TrainboostError(
                f"Can't reach or make {self._name} on the Hub: {_cause(error)}\n"
                "Check the network, --hub_model_id and your token (`hf auth login`), or drop --push_to_hub."
            ) from error
        self._name = made.repo_id

    def follow(self, trainer: Trainer, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints, trainer.hub_model_id = trainer, checkpoints, self._name
        trainer.add_callback(self)

    def on_save(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        """Upload the checkpoint in the background, as `--hub_strategy` says."""
        is_busy = not (self._last.done() or args.hub_always_push)
        if args.process_index or args.hub_strategy == "end" or self._checkpoints.is_rolling or is_busy:
            return
        checkpoint = self._folder / f"checkpoint-{state.global_step}"
        place = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(args.hub_strategy.value)
        files = _matching(checkpoint, MODEL_FILES) if state.global_step < state.max_steps else {}  # the result is next
        if place:
            whole = _matching(checkpoint, (*MODEL_FILES, *STATE_FILES))
            files |= {f"{place}/{name}": path for name, path in whole.items()}
        if files:
            self._last = self._start(files, f"Training in progress, step {state.global_step}", checkpoint.name)

    @phase("Uploading the result")
    def send_result(self, names: Iterable[str]) -> None:
        """`names` are those of the files that this run has just saved."""
        trainer, data = self._trainer, self._job.script.dataset_name
        if trainer.args.process_index:
            return
        files = {name: self._folder / name for name in names if name not in _PRIVATE}
        with tempfile.TemporaryDirectory() as spare:
            about = {"dataset_name": data} if data and not Path(data).exists() and type(trainer) is not Trainer else {}
            about["model_name"] = self._name.rpartition("/")[2]
            trainer.create_model_card(**about)  # unless the user has a README there
            files[CARD] = self._folder / CARD
            if not (files[CARD].is_file() and files[CARD].read_bytes().startswith(b"---")):  # not a model card
                with replacing(trainer.args, "output_dir", spare):
                    type(trainer).create_model_card(trainer, **about)
                files[CARD] = Path(spare, CARD)
            upload = self._start(files, "End of training")
        if error := upload.exception():
            raise TrainboostError(
                f"The result is saved in {self._folder}, but its upload to {self._name} failed: {_cause(error)}\n"
                "To try again, add --resume_from_checkpoint. No step is taken twice."
            ) from error
        say(f"Uploaded to {self._name}.")

    def _start(self, files: dict[str, Path], message: str, optional: str | None = None) -> Future[None]:
        """The files are linked into a folder of their own, since their checkpoint may go before they are sent."""
        self._trainer.callback_handler.on_push_begin(self._trainer.args, self._trainer.state, self._trainer.control)
        staging = tempfile.TemporaryDirectory(prefix=_STAGING, dir=self._folder)
        for name, path in files.items():
            (link := Path(staging.name, name)).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, link)
            except OSError:  # on another drive, or one that has no links
                shutil.copyfile(path, link)

        def send() -> None:
            options = {"token": self._token, "revision": self._job.args.hub_revision, "commit_message": message}
            try:
                with staging:
                    hub_api().upload_folder(repo_id=self._name, folder_path=staging.name, **options)
            except Exception as error:
                if not optional:
                    raise
                say(f"The upload of {optional} failed, and training goes on: {_cause(error)}")

        return self._worker.submit(send)


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path for name, path in found.items() if any(fnmatch(name, each) for each in patterns)}


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
