"""If one of these fails after an upgrade of PyTorch, adapt xraydet/torch_internals.py."""

import torch

from xraydet.structures import Candidates
from xraydet.torch_internals import EagerDispatchMode, disable_compiler, supports_cpu_bf16, tree_leaves, tree_map_only


def test_tree_functions_traverse_named_tuples():
    doubled = tree_map_only(torch.Tensor, lambda x: 2 * x, (Candidates(torch.tensor(1), torch.tensor(2)), 5))
    assert isinstance(doubled[0], Candidates)
    assert tree_leaves(doubled) == [2, 4, 5]


def test_disable_compiler_runs_function_eagerly():
    is_compiling = disable_compiler(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda: is_compiling(), backend="eager")()


def test_eager_dispatch_mode_overrides_existing_hook():
    assert EagerDispatchMode.__base__._should_skip_dynamo()
    assert not EagerDispatchMode._should_skip_dynamo()


def test_memory_pool_functions_exist():
    assert {"_cuda_endAllocateToPool", "_cuda_releasePool"} <= vars(torch.cuda.memory).keys()


def test_supports_cpu_bf16_returns_bool():
    assert isinstance(supports_cpu_bf16(), bool)
