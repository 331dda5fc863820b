"""Changes to a Piper voice's ONNX graph.

It draws noise inside, where no seed can reach, so the noise becomes an input. So does the speed. And it is cut in two
before its decoder, which takes most of the time, so that a clause's first sound need not wait for its last.
"""

from typing import Any

import numpy as np

from duplex.frames import Pcm

DRAWS = 65_537  # a long clause needs more and wraps round; a prime length keeps the repeats out of step


def draw_noise(seed: int | None, greedy: bool) -> Pcm:
    return np.zeros(DRAWS, np.float32) if greedy else np.random.default_rng(seed).standard_normal(DRAWS, np.float32)


def split(model: Any) -> tuple[Any, Any]:
    """The encoder, which gives latent frames and each phoneme's duration, and the decoder, which gives samples."""
    from onnx import TensorProto, helper

    graph = model.graph
    _take_noise_as_input(graph)
    makers = {name: node for node in graph.node for name in node.output}
    # Only the decoder upsamples, and it opens with one plain convolution before that.
    node = next(node for node in graph.node if node.op_type == "ConvTranspose")
    while node.op_type not in ("Conv", "DynamicQuantizeLinear"):  # the second leads into a quantised one
        node = makers[node.input[0]]
    latents = helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, [1, "channels", "frames"])
    durations = helper.make_tensor_value_info(_take_speed_as_input(graph), TensorProto.FLOAT, None)
    return _part(model, [], [latents, durations]), _part(model, [latents], [graph.output[0]])


def _part(model: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """What is needed to compute `outputs` from `inputs` and the model's own."""
    from onnx import helper

    given, needed, nodes = {each.name for each in inputs}, {each.name for each in outputs}, []
    for node in reversed(model.graph.node):
        if any(name in needed and name not in given for name in node.output):
            needed.update(node.input)
            nodes.append(node)
    inputs = [*inputs, *(each for each in model.graph.input if each.name in needed)]
    weights = [each for each in model.graph.initializer if each.name in needed]
    graph = helper.make_graph(nodes[::-1], model.graph.name, inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _take_speed_as_input(graph: Any) -> str:
    """Returns the name of the durations.

    Piper's own `length_scale` acts before each duration is rounded up to whole frames, so 1.25 times as fast comes
    out as 1.12. Here the phonemes' boundaries are scaled after that, and rounding errors do not add up.
    """
    from onnx import TensorProto, helper

    graph.input.append(helper.make_tensor_value_info("speed", TensorProto.FLOAT, [1]))
    graph.initializer.append(helper.make_tensor("speed/axis", TensorProto.INT64, [], [-1]))
    ((place, rounding),) = ((place, node) for place, node in enumerate(graph.node) if node.op_type == "Ceil")
    durations, rounding.output[0] = str(rounding.output[0]), "speed/natural"
    steps = []
    for edge, exclusive in (("speed/starts", 1), ("speed/ends", 0)):
        steps += [
            helper.make_node("CumSum", ["speed/natural", "speed/axis"], [f"{edge}/natural"], exclusive=exclusive),
            helper.make_node("Div", [f"{edge}/natural", "speed"], [f"{edge}/scaled"]),
            helper.make_node("Round", [f"{edge}/scaled"], [edge]),
        ]
    for step in reversed([*steps, helper.make_node("Sub", ["speed/ends", "speed/starts"], [durations])]):
        graph.node.insert(place + 1, step)
    return durations


def _take_noise_as_input(graph: Any) -> None:
    from onnx import TensorProto, helper

    graph.input.append(helper.make_tensor_value_info("noise", TensorProto.FLOAT, [DRAWS]))
    for name, value in (("noise/zero", 0), ("noise/one", 1), ("noise/draws", DRAWS)):
        graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [], [value]))
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "RandomNormalLike":
            continue
        like, out = node.input[0], node.output[0]
        # out = noise[arange(like.size) % DRAWS].reshape(like.shape)
        steps = [
            helper.make_node("Size", [like], [f"{out}/size"]),
            helper.make_node("Range", ["noise/zero", f"{out}/size", "noise/one"], [f"{out}/range"]),
            helper.make_node("Mod", [f"{out}/range", "noise/draws"], [f"{out}/indices"]),
            helper.make_node("Gather", ["noise", f"{out}/indices"], [f"{out}/flat"]),
            helper.make_node("Shape", [like], [f"{out}/shape"]),
            helper.make_node("Reshape", [f"{out}/flat", f"{out}/shape"], [out]),
        ]
        del graph.node[place]
        for step in reversed(steps):
            graph.node.insert(place, step)
