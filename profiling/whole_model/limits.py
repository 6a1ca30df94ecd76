"""The least that a workload must read and multiply, from the model's description."""

from mirgemm.model.architectures import AttentionDescription, DeltaNetDescription, parts
from mirgemm.model.schemes import Schemes
from mirgemm.profiling.results import Machine
from mirgemm.profiling.whole_model.subject import Subject
from mirgemm.profiling.workloads import Workload


def kv_bytes(subject: Subject, batch: int, context: float) -> int:
    """The keys and values that one decode step reads."""
    description, size = subject.checkpoint.description, 1 if subject.options.kv_cache_dtype == "fp8" else 2
    layers = (layer.attention for layer in description.layers if isinstance(layer.attention, AttentionDescription))
    return round(batch * sum(2 * size * a.kv_heads * a.head_dim * min(context, a.window or context) for a in layers))


def limit(subject: Subject, workload: Workload, context: float, machine: Machine) -> float:
    """Tokens a second on the roofline. `context` is a sequence's mean length while it is decoded."""
    checkpoint, decoding = subject.checkpoint, workload.phase == "decode"
    description, schemes = checkpoint.description, Schemes(checkpoint, subject.options, None)
    tokens = workload.batch * (1 if decoding else workload.prompt)

    def bytes_of(matrix: parts.Matrix) -> float:
        n, k = matrix.shape
        return n * k * schemes.in_memory(matrix).encoding.bytes_per_weight

    def multiplications_of(matrix: parts.Matrix) -> float:
        """For one token. Those in FP8 count half, since the tensor cores do them at twice the rate."""
        return matrix.shape[0] * matrix.shape[1] / (2 if schemes.in_memory(matrix).encoding.for_fp8 else 1)

    nbytes = bytes_of(checkpoint.head) + (kv_bytes(subject, workload.batch, context) if decoding else 0)
    nbytes += (1 + decoding) * workload.batch * description.state_bytes  # written, and by a decode step also read
    multiplications = float(workload.batch * description.vocab_size * description.hidden_size)
    for matrix in parts.per_layer_embeddings(description).groups.get("projection", ()):
        nbytes += bytes_of(matrix)
        multiplications += tokens * multiplications_of(matrix)
    for layer, names in zip(description.layers, parts.layers(description), strict=True):
        for matrix in (matrix for group in names.groups.values() for matrix in group):
            used, read = 1, 1.0
            if matrix.experts and (routing := layer.feed_forward.routing):
                # Each token is taken to choose its experts at random.
                used, read = routing.top_k, routing.experts * (1 - (1 - routing.top_k / routing.experts) ** tokens)
            nbytes += read * bytes_of(matrix)
            multiplications += tokens * used * multiplications_of(matrix)
        if isinstance(layer.attention, DeltaNetDescription):  # a token recalls from the state, updates it and reads it
            multiplications += tokens * 3 * layer.attention.value_heads * layer.attention.head_dim**2
            continue
        length = context if decoding else workload.prompt
        window = min(length, layer.attention.window or length)
        keys = window if decoding else window - window * (window - 1) / 2 / length  # early tokens see fewer
        multiplications += tokens * keys * 2 * layer.attention.heads * layer.attention.head_dim
    return tokens / machine.least_seconds(nbytes, 2 * multiplications)
