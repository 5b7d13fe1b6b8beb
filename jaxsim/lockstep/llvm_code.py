"""From LLVM's text to machine code for this CPU."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()


def host_machine(level: int) -> llvm.TargetMachine:
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=level, jit=True
    )


def parsed(written: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(str(written))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def loaded(module: llvm.ModuleRef, machine: llvm.TargetMachine, kinds: Sequence[Any]) -> Any:
    """The module's `kernel`, as a function of these ctypes that releases the GIL."""
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    kernel: Any = ctypes.CFUNCTYPE(None, *kinds)(engine.get_function_address("kernel"))
    kernel.engine = engine  # which holds its code
    return kernel
