"""Writes and reads ranks' boxes with torch.distributed.checkpoint, as safetensors. A reader may cut other boxes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from trainboost_distributed.pieces import Box, Piece, local


@dataclass
class Boxed:
    """A rank's part of a tensor."""

    data: Tensor
    box: Box
    shape: tuple[int, ...]

    @classmethod
    def like(cls, piece: Piece, tensor: Tensor) -> "Boxed":
        """`tensor` is laid out as the piece's parameter is."""
        assert piece.box is not None
        return cls(local(tensor).view(piece.box.sizes), piece.box, piece.shape)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(*map(torch.Size, self.box))

    def write_item(self, name: str) -> WriteItem:
        data = TensorWriteData(self.chunk, TensorProperties(self.data.dtype), torch.Size(self.shape))
        return WriteItem(MetadataIndex(name, self.chunk.offsets), WriteItemType.SHARD, tensor_data=data)


class _SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([each.write_item(name) for name, each in self.state_dict.items()])

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].data


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def create_local_plan(self) -> dcp.LoadPlan:
        saved: Any = self.metadata and self.metadata.state_dict_metadata
        items = (create_read_items_for_chunk_list(name, saved[name], [each.chunk]) for name, each in self.state_dict.items())
        return dcp.LoadPlan([item for each in items for item in each])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].data


def write(tensors: dict[str, Boxed], folder: Path) -> None:
    """All ranks call this together. A box that several hold is written once."""
    try:
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(tensors, storage_writer=writer, planner=_SavePlanner(flatten_state_dict=False))
    except CheckpointException as error:
        raise _first_cause(error) from None


def read(tensors: dict[str, Boxed], folder: Path) -> None:
    try:
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), planner=_LoadPlanner(flatten_state_dict=False))
    except CheckpointException as error:
        raise _first_cause(error) from None


def _first_cause(error: CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]
