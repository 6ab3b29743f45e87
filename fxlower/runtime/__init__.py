"""Runs core graphs on torch tensors."""

from fxlower.frontend.interface import Function, inputs_by_position
from fxlower.runtime.boundary import Boundary
from fxlower.runtime.frozen import FrozenFunctions
from fxlower.runtime.plan import Plan

__all__ = ["Boundary", "FrozenFunctions", "Function", "Plan", "inputs_by_position"]
