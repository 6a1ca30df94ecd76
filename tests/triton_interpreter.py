"""Run a Triton function on the CPU.

Triton's interpreter is meant to be switched on for a whole process, keeps BF16 as bare integers, and lacks dependent
launch. It is patched here for the length of one launch.
"""

import pkgutil
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from cutlass_plans.runtime import TritonFunction
from mirgemm.model.kernels.dispatch import Operation, interceptor

_builder = interpreter.interpreter_builder
_cast, _binary, _patch_tensor = _builder.cast_impl, _builder.binary_op, interpreter._patch_lang_tensor


@contextmanager
def interpreted():
    """Inside, an operation on CPU tensors runs its Triton kernel in the interpreter."""
    with patch.object(TritonFunction, "_run", _interpret), patch.object(Operation, "__call__", _call_kernel):
        yield


def _call_kernel(operation, *arguments, **keywords):
    if intercept := interceptor.get():
        return intercept(operation, arguments, keywords)
    launches = operation.is_triton or arguments[0].is_cuda
    return (operation.kernel if launches else operation.reference)(*arguments, **keywords)


def _interpret(function, grid, arguments, *_):
    jitted, constants = pkgutil.resolve_name(function.path), dict(function.constants)
    names = [name for name in jitted.arg_names if name not in constants]
    values = {
        name: _typed(argument, kind)
        for name, argument, (kind, _) in zip(names, arguments, function.parameters, strict=True)
    }
    with ExitStack() as patches, np.errstate(all="ignore"):
        for owner, name, replacement in (
            (JITFunction, "__call__", _call_helper),
            (_builder, "cast_impl", _cast_with_rounding),
            (_builder, "create_fp_to_fp", _cast_with_rounding),
            (_builder, "binary_op", _binary_with_booleans),
            (_builder, "create_dot", _dot_in_float64),
            (interpreter, "_patch_lang_tensor", _patch_tensor_and_index),
            (tl.extra.cuda, "gdc_wait", lambda: None),
            (tl.extra.cuda, "gdc_launch_dependents", lambda: None),
        ):
            patches.enter_context(patch.object(owner, name, replacement))
        # Triton's own helpers, such as tl.sum, reach the language through tl.core.
        patches.callback(interpreter._patch_lang(tl.sum.fn).restore)
        interpreter.InterpretedFunction(jitted.fn)[grid](**values, **constants)


def _typed(argument: Any, kind: str) -> Any:
    """The argument as the compiled kernel would see it."""
    dtype = tl.str_to_ty(kind, None)
    if dtype.is_ptr():
        if argument is not None:
            assert argument.element_size() * 8 == max(8, dtype.element_ty.primitive_bitwidth), (argument.dtype, kind)
        value = np.array([0 if argument is None else argument.data_ptr()], np.uint64)
    else:
        value = np.array([argument], interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(value, dtype), dtype)


def _call_helper(helper: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(helper.fn)
    return (rewritten or interpreter.InterpretedFunction(helper.fn).rewrite())(*arguments, **keywords)


def _widened(value: Any) -> Any:
    if value.dtype.scalar == tl.float8e4nv:
        floats = torch.from_numpy(value.data.copy()).view(torch.float8_e4m3fn).float()
        return interpreter.TensorHandle(floats.numpy(), tl.float32)
    if value.dtype.scalar != tl.bfloat16:
        return value
    return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast_with_rounding(value: Any, dtype: Any, *_: Any) -> Any:
    value = _widened(value)
    if dtype.scalar == tl.float8e4nv:  # the GPU's conversion saturates
        codes = torch.from_numpy(value.data.astype(np.float32)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)
    if dtype.scalar != tl.bfloat16:
        return _cast(value, dtype)
    rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _binary_with_booleans(left: Any, right: Any, operation: Any) -> Any:
    """Triton gives a comparison its operands' type, so a broadcast makes it a mask of integers, which 3.9 refuses."""
    result = _binary(left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _dot_in_float64(left: Any, right: Any, addend: Any, *_: Any) -> Any:
    """In float32, BLAS may round a row by where it lies in the tile. Tensor cores do not."""
    product = _widened(left).data.astype(np.float64) @ _widened(right).data
    return interpreter.TensorHandle(product.astype(np.float32) + addend.data, tl.float32)


def _patch_tensor_and_index(tensor: Any, scope: Any) -> None:
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # NumPy 2.4 refuses int(array([1]))
