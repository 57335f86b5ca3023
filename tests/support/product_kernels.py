"""Finds the kernels in the product's source, so that a test of all of them fails when it lacks a new one."""

import ast

from tests.support.processes import ROOT

FUSED = ("fused", "kernels.fused", "torch.compile")
TRITON = ("jit", "triton.jit")
_DEFINITION_OF_FUSED = ("megarlhf.models.kernels", "torch.compile")


def kernel_name(function):
    """Return the name under which `find_kernels` lists a function."""
    return f"{function.__module__}.{function.__name__}"


def find_kernels(compilers):
    """Return `module.function` for each function that one of these decorators compiles.

    Any other use of a decorator, as in `fused(function)`, is listed as `module:line`.
    """
    found = set()
    for path in (ROOT / "megarlhf").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        nodes = list(ast.walk(ast.parse(path.read_text())))
        decorated = {
            part: f"{module}.{function.name}"
            for function in nodes
            if isinstance(function, ast.FunctionDef)
            for decorator in function.decorator_list
            for part in ast.walk(decorator)
        }
        for node in nodes:
            name = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else None
            if name in compilers and (module, name) != _DEFINITION_OF_FUSED:
                found.add(decorated.get(node, f"{module}:{node.lineno}"))
    return found
