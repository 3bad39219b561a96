#!/usr/bin/env python3
"""Fuzzes the ONNX importer, from the file to generated source, under a cap of 2 GiB.

    fuzz_onnx.py [--tenweft PATH] [--seconds 600] [--seed 0] [--found DIR] [MODEL ...]

It damages the node tests of the installed `onnx` package, and any MODEL. Most damage keeps a file readable, so that it
reaches the operators. A file is kept in DIR if tenweft panics, is killed, or takes 20 s.
"""

import argparse
import collections
import os
import pathlib
import random
import subprocess
import tempfile
import time
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as node_tests

MEMORY_BYTES = 2 << 30
SECONDS_FOR_ONE = 20
NUMBERS = [0, 1, -1, 2, 3, -2, 4, 5, 7, 64, -100, 10**5, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def with_constant_inputs(model: onnx.ModelProto, inputs: list[np.ndarray]) -> onnx.ModelProto:
    """Small inputs become initializers, since those may decide shapes."""
    for value, array in zip(list(model.graph.input), inputs):
        if isinstance(array, np.ndarray | np.generic) and array.size <= 8 and array.dtype.kind in "ifb":
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
            model.graph.input.remove(value)
    return model


def graphs_in(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [graph] + [found for subgraph in inner for found in graphs_in(subgraph)]


def damage_list(values: list[int], rng: random.Random) -> None:
    if values and rng.random() < 0.7:
        values[rng.randrange(len(values))] = rng.choice(NUMBERS)
    elif values and rng.random() < 0.5:
        values.pop()
    else:
        values.append(rng.choice(NUMBERS))


def damage_tensor(tensor: onnx.TensorProto, rng: random.Random) -> None:
    array = onnx.numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.7:
        array.flat[rng.randrange(array.size)] = rng.choice(FLOATS if array.dtype.kind == "f" else NUMBERS)
    else:
        array = np.resize(array, [rng.randrange(4) for _ in range(rng.randrange(3))]).astype(rng.choice([array.dtype, "f4", "i8"]))
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def damage_attribute(graph: onnx.GraphProto, rng: random.Random) -> None:
    node = rng.choice(graph.node)
    if not node.attribute or rng.random() < 0.3:
        name, stated = rng.choice(list(onnx.defs.get_schema(node.op_type).attributes.items()))
        node.attribute.add(name=name, type=int(stated.type))
    attribute = rng.choice(node.attribute)
    attribute.i, attribute.f = rng.choice(NUMBERS), rng.choice(FLOATS)
    damage_list(attribute.ints, rng)
    if attribute.HasField("t"):
        damage_tensor(attribute.t, rng)


def damage_input(graph: onnx.GraphProto, rng: random.Random) -> None:
    tensor = rng.choice(graph.input).type.tensor_type
    match rng.randrange(6):
        case 0:
            tensor.elem_type = rng.randrange(18)
        case 1:
            tensor.shape.dim.pop()
        case 2:
            tensor.shape.dim.add(dim_value=rng.randrange(3))
        case 3:
            rng.choice(tensor.shape.dim).dim_param = rng.choice("NM")
        case _:
            rng.choice(tensor.shape.dim).dim_value = rng.choice(NUMBERS)


def damage_wiring(graph: onnx.GraphProto, rng: random.Random) -> None:
    node = rng.choice(graph.node)
    names = ["", *(value.name for value in [*graph.input, *graph.initializer]), *rng.choice(graph.node).output]
    match rng.randrange(5):
        case 0:
            node.op_type = rng.choice(OPERATORS)
            del node.attribute[:]
        case 1:
            rng.choice([node.input, node.output, node.attribute, graph.input, graph.output]).pop()
        case 2:
            node.input.append(rng.choice(names))
        case _:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)


def damage_initializer(graph: onnx.GraphProto, rng: random.Random) -> None:
    damage_tensor(rng.choice(graph.initializer), rng)


def damaged(contents: bytes, rng: random.Random) -> bytes:
    if rng.random() < 0.1:
        start = rng.randrange(len(contents))
        return contents[:start] + rng.randbytes(rng.randrange(3)) + contents[start + rng.choice([1, 1, 2, len(contents)]) :]
    model = onnx.load_from_string(contents)
    if rng.random() < 0.1:
        model.opset_import[0].version = rng.randrange(7, 30)
    remaining = rng.choice([1, 1, 2, 3])
    while remaining:
        damage = rng.choice([damage_attribute, damage_input, damage_wiring, damage_initializer])
        try:
            damage(rng.choice(graphs_in(model.graph)), rng)
            remaining -= 1
        except (IndexError, ValueError, OverflowError, TypeError, NotImplementedError, onnx.defs.SchemaError):
            # This model has nothing that can be damaged in this way.
            remaining -= rng.random() < 0.1
    return model.SerializeToString()


def outcome_of(tenweft: str, path: pathlib.Path) -> tuple[str, str]:
    command = ["prlimit", f"--as={MEMORY_BYTES}", tenweft, "show", str(path), "--emit", "source"]
    try:
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=SECONDS_FOR_ONE, check=False)
    except subprocess.TimeoutExpired:
        return "FAILED", "hangs"
    message = " ".join(done.stderr.decode(errors="replace").split())
    return {0: "imported", 1: "refused"}.get(done.returncode, "FAILED"), message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=pathlib.Path)
    parser.add_argument("--tenweft", default="target/release/tenweft", type=os.path.abspath)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--found", type=pathlib.Path, default="target/fuzz/found")
    args = parser.parse_args()
    args.found.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")

    # Each operator is picked equally often, however many tests it has.
    by_operator = collections.defaultdict(list, {str(path): [path.read_bytes()] for path in args.models})
    for case in node_tests.collect_testcases(None):
        by_operator[case.model.graph.node[-1].op_type].append(with_constant_inputs(case.model, case.data_sets[0][0]).SerializeToString())
    groups, rng, counts = list(by_operator.values()), random.Random(args.seed), collections.Counter[str]()
    end = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.onnx")
        while time.monotonic() < end:
            path.write_bytes(damaged(rng.choice(rng.choice(groups)), rng))
            outcome, message = outcome_of(args.tenweft, path)
            counts[outcome] += 1
            if outcome == "FAILED":
                kept = args.found / f"{args.seed}-{counts.total()}.onnx"
                kept.write_bytes(path.read_bytes())
                print(f"FAILED {kept}: {message[:300]}", flush=True)
    print(dict(counts))
    raise SystemExit(bool(counts["FAILED"]))


if __name__ == "__main__":
    main()
