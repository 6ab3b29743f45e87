"""Every use of torch's private API, so that a new release of torch breaks one folder."""

# ruff: noqa: F403
from fxlower.frontend.torch_private.releases import importing_private_names

with importing_private_names(__name__):
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.utils import _pytree

    from fxlower.frontend.torch_private.exported import *
    from fxlower.frontend.torch_private.guards import *
    from fxlower.frontend.torch_private.modules import *
    from fxlower.frontend.torch_private.reuse import *
    from fxlower.frontend.torch_private.schemas import *
    from fxlower.frontend.torch_private.symbolic import *
    from fxlower.frontend.torch_private.tensors import *
    from fxlower.frontend.torch_private.tracing import *

pytree = _pytree
