"""Each test fails if a private attribute of torch disappears or changes its meaning."""

import re
from importlib.resources import files

import pytest
import torch
from torch import nn

from evalcallbacks.engine.model import torch_compat


def read_torch_source(path):
    return files("torch").joinpath(path).read_text(encoding="utf-8")


@pytest.mark.parametrize("register_hook", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_forward_hooks_are_detected(register_hook):
    module = nn.Identity()
    with register_hook(module, lambda *_: None):
        assert torch_compat.has_forward_hooks(module)
    assert not torch_compat.has_forward_hooks(module)


def test_the_buffer_mapping_is_the_modules_own():
    module = nn.BatchNorm1d(2)
    torch_compat.get_buffers(module)["running_mean"] = None
    assert module.running_mean is None


def test_an_in_place_write_increments_the_version():
    tensor = torch.zeros(1)
    version = torch_compat.get_version(tensor)
    assert torch_compat.get_version(tensor.add_(1)) > version


def test_tree_leaves_flattens_nested_arguments():
    assert torch_compat.tree_leaves(((1, [2]), {"key": 3})) == [1, 2, 3]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_the_onednn_linear_operator_exists():
    assert torch_compat.run_onednn_linear(torch.ones(1, 3), torch.ones(2, 3), None).tolist() == [[3, 3]]


def test_a_compiled_module_is_detected_and_unwrapped():
    module = nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert compiled.get_submodule(torch_compat.COMPILED_MODULE_ATTRIBUTE) is module
    assert torch_compat.is_dynamo_imported()


def test_the_name_of_the_fsdp_flat_parameter_is_unchanged():
    assert f'FLAT_PARAM = "{torch_compat.FLAT_PARAMETER_NAME}"' in read_torch_source(
        "distributed/fsdp/fully_sharded_data_parallel.py"
    )


@pytest.mark.parametrize("name", ["_cuda_endAllocateToPool", "_cuda_releasePool"])
def test_the_cuda_memory_pool_functions_are_declared(name):
    """A CPU build lacks the functions, but has their stubs."""
    assert re.search(rf"def {name}\(\s*device: _int,\s*mempool_id:", read_torch_source("_C/__init__.pyi"))
