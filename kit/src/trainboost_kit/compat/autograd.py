"""Autograd's private names, which say where a node was made: each thread numbers its nodes in order."""

import torch

next_node_number = torch._C._autograd._get_sequence_nr


def running_node_number() -> int | None:
    """That of the node whose backward this thread is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
