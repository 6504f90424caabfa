"""torch.compile's private names. They stand apart because importing them is slow."""

from torch._dynamo import maybe_mark_dynamic as maybe_mark_dynamic
from torch._dynamo.decorators import skip as skip
from torch._dynamo.symbolic_convert import InstructionTranslator


def is_tracing_fullgraph() -> bool:
    return InstructionTranslator.current_tx().one_graph
