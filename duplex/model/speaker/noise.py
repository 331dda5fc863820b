"""Piper draws noise inside its graph, where no seed can reach. This makes the noise an input."""

from typing import Any

import numpy as np

from duplex.frames import Pcm

DRAWS = 65_537  # a long clause needs more and wraps round; a prime length keeps the repeats out of step


def draw_noise(seed: int | None, greedy: bool) -> Pcm:
    return np.zeros(DRAWS, np.float32) if greedy else np.random.default_rng(seed).standard_normal(DRAWS, np.float32)


class NoiseFedSession:
    """Stands in for the ONNX session that Piper runs, and gives it `noise`."""

    def __init__(self, model: Any, options: Any) -> None:
        import onnxruntime

        _take_noise_as_input(model.graph)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.noise = draw_noise(None, greedy=False)

    def run(self, outputs: list[str] | None, inputs: dict[str, Any]) -> Any:
        return self._session.run(outputs, {**inputs, "noise": self.noise})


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
