"""Writes and reads ranks' boxes with torch.distributed.checkpoint, as safetensors. A reader may ask for other boxes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from trainboost_distributed.shard_specs import Box, ShardSpec, local


@dataclass
class Boxed:
    """A rank's part of a tensor."""

    data: Tensor
    box: Box
    shape: tuple[int, ...]

    @classmethod
    def like(cls, spec: ShardSpec, tensor: Tensor) -> "Boxed":
        """`tensor` is laid out as the spec's parameter is."""
        assert spec.box is not None
        return cls(local(tensor).view(spec.box.sizes), spec.box, spec.shape)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(*map(torch.Size, self.box))

    def write_item(self, name: str) -> WriteItem:
        data = TensorWriteData(self.chunk, TensorProperties(self.data.dtype), torch.Size(self.shape))
        return WriteItem(MetadataIndex(name, self.chunk.offsets), WriteItemType.SHARD, tensor_data=data)


class _SavePlanner(DefaultSavePlanner):
    def __init__(self, tensors: dict[str, Boxed]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> SavePlan:
        return SavePlan([each.write_item(name) for name, each in self._tensors.items()])

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._tensors[index.fqn].data


class _LoadPlanner(DefaultLoadPlanner):
    def __init__(self, tensors: dict[str, Boxed]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> LoadPlan:
        saved: Any = self.metadata and self.metadata.state_dict_metadata
        items = []
        for name, each in self._tensors.items():
            items += create_read_items_for_chunk_list(name, saved[name], [each.chunk])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._tensors[index.fqn].data


def write(tensors: dict[str, Boxed], folder: Path) -> None:
    """All ranks call this together. A box that several hold is written once."""
    try:
        writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
        save({}, storage_writer=writer, planner=_SavePlanner(tensors))
    except CheckpointException as error:
        raise _first_cause(error) from None


def read(tensors: dict[str, Boxed], folder: Path) -> None:
    try:
        load({}, storage_reader=HuggingFaceStorageReader(str(folder)), planner=_LoadPlanner(tensors))
    except CheckpointException as error:
        raise _first_cause(error) from None


def _first_cause(error: CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]
