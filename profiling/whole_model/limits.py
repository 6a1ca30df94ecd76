"""The least that a workload must read and multiply, from the model's description."""

from mirgemm.model.architectures import AttentionDescription, DeltaNetDescription, Description, parts
from mirgemm.model.schemes import Schemes
from mirgemm.profiling.results import Machine
from mirgemm.profiling.whole_model.subject import Subject
from mirgemm.profiling.workloads import Workload


def kv_bytes(description: Description, batch: int, context: float) -> int:
    """That one decode step reads: BF16 keys and values."""
    layers = (layer.attention for layer in description.layers if isinstance(layer.attention, AttentionDescription))
    return round(batch * sum(2 * 2 * a.kv_heads * a.head_dim * min(context, a.window or context) for a in layers))


def limit(subject: Subject, workload: Workload, context: float, machine: Machine) -> float:
    """Tokens a second on the roofline. `context` is a sequence's mean length while it is decoded."""
    checkpoint, decoding = subject.checkpoint, workload.phase == "decode"
    description, schemes = checkpoint.description, Schemes(checkpoint, subject.options, None)
    tokens = workload.batch * (1 if decoding else workload.prompt)

    def bytes_of(matrix: parts.Matrix) -> float:
        n, k = matrix.shape
        return n * k * schemes.in_memory(matrix).encoding.bytes_per_weight

    nbytes = bytes_of(checkpoint.head) + (kv_bytes(description, workload.batch, context) if decoding else 0)
    nbytes += (1 + decoding) * workload.batch * description.state_bytes  # written, and by a decode step also read
    multiplications = float(workload.batch * description.vocab_size * description.hidden_size)
    for matrix in parts.per_layer_embeddings(description).groups.get("projection", ()):
        nbytes += bytes_of(matrix)
        multiplications += tokens * matrix.shape[0] * matrix.shape[1]
    for layer, names in zip(description.layers, parts.layers(description), strict=True):
        for matrix in (matrix for group in names.groups.values() for matrix in group):
            used, read = 1, 1.0
            if matrix.experts and (routing := layer.feed_forward.routing):
                # Each token is taken to choose its experts at random.
                used, read = routing.top_k, routing.experts * (1 - (1 - routing.top_k / routing.experts) ** tokens)
            nbytes += read * bytes_of(matrix)
            multiplications += tokens * used * matrix.shape[0] * matrix.shape[1]
        if isinstance(layer.attention, DeltaNetDescription):  # a token recalls from the state, updates it and reads it
            multiplications += tokens * 3 * layer.attention.value_heads * layer.attention.head_dim**2
            continue
        length = context if decoding else workload.prompt
        window = min(length, layer.attention.window or length)
        keys = window if decoding else window - window * (window - 1) / 2 / length  # early tokens see fewer
        multiplications += tokens * keys * 2 * layer.attention.heads * layer.attention.head_dim
    return tokens / machine.least_seconds(nbytes, 2 * multiplications)
