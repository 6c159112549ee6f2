"""A stand-in for a GPU, which computes on the CPU and is as strict as CUDA about mixing devices.

Its tensors are plain ones, of torch's spare backend, over the CPU's memory. Importing this makes it
the accelerator of the whole process for good. It knows no streams, autocast or pinned memory.
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE_TYPE = "standin"
aten = torch.ops.aten
CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
INDEXING = {aten.index, aten._index_put_impl_}  # take their indices from the CPU too
FILLING = {aten._index_put_impl_, aten.fill_, aten.masked_fill_, aten.index_fill_}  # and a number

refusals = []  # kept, since a fallback may swallow the error


class Backend(backend_registration._DummyBackendModule):
    """It draws from the CPU's default generator, which whoever seeds or forks it covers too."""

    Stream, stream = torch.cpu.Stream, staticmethod(torch.cpu.stream)

    def manual_seed(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.empty(0, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, Backend())
DEVICE = torch.device(DEVICE_TYPE, 0)


class Generator(torch.Generator):
    on_device: ClassVar = {}  # by address, since a kernel gets another Python object

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device).type == DEVICE_TYPE:
            cls.on_device[generator._cdata] = generator
        return generator


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host  # which owns the memory
    return storage


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, tensor, storage, *layout)


def _on_device(host, tensor=None):
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return _point(tensor, _device_storage(host.untyped_storage()), host)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    return _point(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().host, tensor)


def _fault(operator, args, kwargs):
    """Why CUDA would refuse the call, if it would."""
    if kwargs.get("generator") and kwargs["generator"]._cdata not in Generator.on_device:
        return "draws on the device from a generator of the CPU"
    if operator.overloadpacket in INDEXING:
        if args[0].is_cpu:
            return "indexes a tensor on the CPU with one on the device"
        args = args[:1] + args[2:]
    takes_numbers = torch.Tag.pointwise in operator.tags or operator.overloadpacket in FILLING
    written = args[0] if operator.overloadpacket.__name__.endswith("_") else kwargs.get("out")
    for tensor in tree_leaves((args, kwargs)):
        is_stray = isinstance(tensor, Tensor) and tensor.is_cpu
        if is_stray and (tensor.ndim or not takes_numbers or tensor is written):
            return "mixes tensors on the CPU and on the device"
    return None


def _compute(operator, *args, **kwargs):
    if operator is not aten.copy_.default and (fault := _fault(operator, args, kwargs)):
        refusals.append(f"{operator} {fault}")
        raise RuntimeError(refusals[-1])
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    formals = zip(operator._schema.arguments, args, strict=False)
    if any(str(formal.type) == "Tensor" and isinstance(x, int | float) for formal, x in formals):
        operator = operator.overloadpacket  # torch has unwrapped a number, so choose again
    given = {}

    def lend(tensor):
        host = _on_host(tensor)
        given[id(host)] = tensor, host
        return host

    def take_back(host):
        if id(host) not in given:
            return _on_device(host)
        tensor = given[id(host)][0]
        return tensor if tensor.shape == host.shape else _on_device(host, tensor)  # it was resized

    args, kwargs = tree_map_only(Tensor, lend, (args, kwargs))
    return tree_map_only(Tensor, take_back, operator(*args, **kwargs))


def _register():
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    whole = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
    for name in torch._C._dispatch_get_all_op_names():
        if name in whole or (name.startswith("aten::") and has_kernel(name, "CPU")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            only_describes = operator.is_view or packet == "set_"
            kernel = (operator.redispatch, CPU_KEY) if only_describes else (_compute, operator)
            library.impl(operator, partial(*kernel), "PrivateUse1")
    return library


_library = _register()  # the kernels last as long as this does
# What a backend written in Python cannot provide.
_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda self: (
    _device_storage(_clone(self.host)) if self.device == DEVICE else _clone(self)
)
torch.accelerator.synchronize = lambda device=None: None
torch.Generator = Generator
