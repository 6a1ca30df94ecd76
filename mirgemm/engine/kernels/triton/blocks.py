"""What the sampling kernels share. A row's result depends on no other row."""

import triton
import triton.language as tl

NEVER = tl.constexpr(float("-inf"))
LARGEST = tl.constexpr(1e30)

# The words of a policy: see ../policy.py.
WORDS = tl.constexpr(8)
POSITION, SCALE = tl.constexpr(2), tl.constexpr(4)


@triton.jit
def wait():
    """Only the launch overlaps the kernel before: nothing is read or written until that has finished."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def tame(logits):
    return tl.where(logits > NEVER, tl.minimum(tl.maximum(logits, -LARGEST), LARGEST), NEVER)


@triton.jit
def load_block(row, block, vocab_size, cutoff, BLOCK: tl.constexpr):
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    logits = tame(tl.load(row + tokens, tokens < vocab_size, NEVER))
    return tl.where(logits >= cutoff, logits, NEVER)


@triton.jit
def load_summary(summary, row, vocab_size, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    blocks, count = tl.arange(0, BLOCKS), tl.cdiv(vocab_size, BLOCK)
    pairs = summary + 2 * (row * count + blocks)
    return tl.load(pairs, blocks < count, NEVER), tl.load(pairs + 1, blocks < count, 0.0)


@triton.jit
def summarize(summary, logits, stride, vocab_size, policies, cutoffs, has_policies, has_cutoffs, BLOCK: tl.constexpr):
    wait()
    row, block = tl.program_id(0), tl.program_id(1)
    scale = tl.load(policies + row * WORDS + SCALE, has_policies != 0, 0).to(tl.float32, bitcast=True)
    scale = tl.where(has_policies != 0, scale, 1.0)
    values = load_block(
        logits + row * stride, block, vocab_size, tl.load(cutoffs + row, has_cutoffs != 0, NEVER), BLOCK
    )
    peak = tl.max(values)
    pair = summary + 2 * (row * tl.num_programs(1) + block)
    tl.store(pair, peak)
    tl.store(pair + 1, tl.sum(tl.where(values > NEVER, tl.exp((values - peak) * scale), 0.0)))
